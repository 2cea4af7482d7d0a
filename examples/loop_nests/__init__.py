"""Numerical programs as plain loops, without blocks: the benchmark of the loop scheduler.

    func = load("cholesky", small=True)
    tensorir.build(func)(*arguments("cholesky", func))

Upper-case sizes are constants of a program's file. Lower-case ones are symbolic sizes and scalar
parameters, whose values the compiler is not told. Any array may be both an input and an output.
"""

import re
from pathlib import Path

import numpy as np

import tensorir

_SMALL = "small_sizes"  # the attribute that tells `arguments` which run-time values to use

# A constant has its small value here. A run-time value has its full value and its small one.
_CORE_SIZES = {
    "covariance": {"N": 131, "M": 101},
    "gauss_seidel": {"N": 211, "STEPS": 11},
    "jacobi_2d": {"N": 307, "STEPS": 11},
    "lu": {"N": 157},
    "normal_equations_step": {"M": 601, "N": 709},
    "scaled_gemm": {"M": 101, "N": 131, "K": 113},
    "shortest_paths": {"N": 139},
    "symmetric_rank_k": {"N": 149, "K": 113},
    "triangular_product": {"M": 127, "N": 139},
    "two_products": {"M": 83, "K": 101, "L": 89, "N": 107},
    "unsharp_mask": {"H": 401, "W": 613},
    "yee_grid": {"M": 211, "N": 263, "STEPS": 11},
}
_SIZES = {
    **_CORE_SIZES,
    "cholesky": {"n": (1500, 199)},
    "gram_schmidt": {"M": 139, "N": 89},
    "triangular_solve": {"n": (7000, 907)},
    "triangular_solve_many": {"N": 151, "M": 131},
    "gaussian_elimination": {"n": (1200, 173)},
    "syr2k": {"N": 137, "K": 109, "alpha": (1.5, 1.5), "beta": (0.75, 0.75)},
    "symm": {"M": 127, "N": 149},
    "correlation": {"n": (900, 151), "m": (700, 113)},
    "doitgen": {"M": 17, "N": 19, "K": 67},
    "gemver": {"N": 601, "alpha": (1.5, 1.5), "beta": (0.75, 0.75)},
    "bicg": {"m": (7000, 701), "n": (7500, 809)},
    "mvt": {"N": 709},
    "power_iteration": {"n": (2500, 307), "steps": (60, 11)},
    "jacobi_1d": {"n": (3_000_000, 50_021), "steps": (60, 23)},
    "jacobi_copy_back": {"m": (2200, 263), "n": (2500, 311), "steps": (40, 11)},
    "heat_3d": {"N": 47, "STEPS": 5},
    "seidel_9_point": {"N": 199, "sweeps": (40, 11)},
    "wave_2d": {"M": 223, "N": 277, "STEPS": 11},
    "red_black": {"N": 283, "SWEEPS": 11},
    "adi": {"N": 163, "STEPS": 5, "r": (0.4, 0.4)},
    "nussinov": {"N": 199},
    "edit_distance": {"m": (6000, 809), "n": (7000, 911)},
    "knapsack": {"ITEMS": 211, "CAPACITY": 3001},
    "matrix_chain": {"N": 181},
    "viterbi": {"STATES": 67, "SYMBOLS": 13, "LENGTH": 211},
    "min_plus_product": {"m": (600, 101), "p": (700, 113), "n": (650, 131)},
    "harris_corners": {"H": 307, "W": 419},
    "separable_blur": {"h": (2400, 293), "w": (3200, 401)},
    "sobel_threshold": {"H": 503, "W": 709, "threshold": (400, 400)},
    "pyramid": {"H": 251, "W": 353},
    "deriche": {"H": 307, "W": 419},
    "n_body": {"n": (7000, 701)},
    "mandelbrot": {"H": 127, "W": 173, "limit": (100, 47)},
    "pairwise_distances": {"n": (2500, 251), "d": (70, 37)},
    "k_means": {"N": 4001, "K": 23, "D": 19},
}

CORE = tuple(_CORE_SIZES)
NAMES = tuple(_SIZES)


def load(name, small=False):
    """The program, at its benchmark size or at a small one that no tile divides."""
    text = (Path(__file__).parent / f"{name}.py").read_text()
    if not small:
        return tensorir.parse(text)["main"]
    for size, value in _SIZES[name].items():
        if size.isupper():
            text = re.sub(rf"^{size} = .*", f"{size} = {value}", text, count=1, flags=re.MULTILINE)
    return tensorir.parse(text)["main"].with_attr(_SMALL, True)


def run_time_values(name, func):
    """The values of the symbolic sizes and scalar parameters of `func`, which came from `load`."""
    is_small = _SMALL in func.attrs
    return {size: values[is_small] for size, values in _SIZES[name].items() if size.islower()}


def arguments(name, func, seed=0):
    """Random floats in [-1, 1] and integers of 8 bits, adjusted to what the program needs."""
    rng = np.random.default_rng(seed)
    values = run_time_values(name, func)
    made = {}
    for param in func.params:
        if param not in func.buffers:
            made[param.name] = values[param.name]
            continue
        shape = [values.get(str(size)) or int(size) for size in param.shape]
        if param.dtype.is_float:
            made[param.name] = rng.uniform(-1, 1, shape).astype(str(param.dtype), copy=False)
        else:
            made[param.name] = rng.integers(-128, 128, shape, str(param.dtype))
    for parameter, adjust in _ADJUSTMENTS.get(name, {}).items():
        made[parameter][...] = adjust(made)
    return list(made.values())


def _dominant(matrix):
    """The matrix with a large diagonal, so that it needs no pivoting."""
    matrix[np.diag_indices_from(matrix)] += len(matrix)
    return matrix


# New contents for some arrays, as functions of all the arguments by name.
_ADJUSTMENTS = {
    "lu": {"A": lambda a: _dominant(a["A"])},
    "shortest_paths": {"D": lambda a: abs(a["D"]) + 1},
    "cholesky": {"A": lambda a: _dominant((a["A"] + a["A"].T) / 2)},
    "triangular_solve": {"LU": lambda a: _dominant(a["LU"]) / len(a["LU"])},
    "triangular_solve_many": {"U": lambda a: _dominant(a["U"])},
    "gaussian_elimination": {"A": lambda a: _dominant(a["A"])},
    "power_iteration": {"A": lambda a: abs(a["A"])},
    "wave_2d": {"Speed": lambda a: 0.4 + 0.2 * a["Speed"]},
    "nussinov": {"Bases": lambda a: a["Bases"] % 4},
    "edit_distance": {"A": lambda a: a["A"] % 4, "B": lambda a: a["B"] % 4},
    "knapsack": {"Weight": lambda a: abs(a["Weight"]) + 1, "Value": lambda a: abs(a["Value"])},
    "matrix_chain": {"Size": lambda a: a["Size"] % 64 + 2},
    "viterbi": {"Seen": lambda a: a["Seen"] % a["Emit"].shape[1]},
    "separable_blur": {"Taps": lambda a: abs(a["Taps"]) / abs(a["Taps"]).sum()},
    "sobel_threshold": {"Image": lambda a: a["Image"] + 128},
    "n_body": {"Mass": lambda a: abs(a["Mass"])},
    "mandelbrot": {
        "Re": lambda a: np.linspace(-1.99, 0.61, len(a["Re"])),
        "Im": lambda a: np.linspace(-1.13, 1.17, len(a["Im"])),
    },
}
