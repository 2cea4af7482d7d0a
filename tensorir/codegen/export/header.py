"""Generate the C header of an exported module. docs/deployment.md describes the interface."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tensorir.errors import BuildError
from tensorir.ir import HANDLE, VOID, Buffer, Var
from tensorir.runtime import Signature
from tensorir.runtime.call.signature import show_sizes
from tensorir.runtime.cpu.abi import C_VERSION, MESSAGE_BYTES, Status, wide
from tensorir.target.system import is_in_libc

# A type's code is its position, from 1. New ones go at the end.
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz"),
)

_FIRST_WORDS = "/* Written by tensorir"
_C_TYPES = {"float64": "double ", "int64": "int64_t ", "uint64": "uint64_t ", "handle": "void *"}
_STATUSES = {
    Status.OK: "",
    Status.BAD_ARGUMENT: "Nothing has been written.",
    Status.KERNEL_FAILED: "A check or an allocation failed. Outputs may be partly written.",
    Status.UNSUPPORTED: "The CPU lacks a feature, or there is no suitable GPU.",
    Status.DEVICE_FAILED: "A CUDA call failed.",
}


def c_word(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def c_names(library: str, functions: Iterable[str], aliases: Mapping[str, str]) -> dict[str, str]:
    """Each function's C name, taken from its "global_symbol" if it has one."""
    owners: dict[str, str] = {}
    chosen = {name: alias for alias, name in aliases.items()}
    for name in functions:
        symbol = f"{library}_{c_word(chosen.get(name, name))}"
        if (other := owners.setdefault(symbol, name)) != name:
            raise BuildError(f'the functions "{other}" and "{name}" would both be {symbol} in C')
        if is_in_libc(symbol):
            raise BuildError(f"the C library already has {symbol}", hint="Pass a different name=.")
    return {name: symbol for symbol, name in owners.items()}


def is_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_FIRST_WORDS)) == _FIRST_WORDS.encode()
    except OSError:
        return False


def write_header(
    library: str, functions: Mapping[str, Signature], target: str, gpu: bool, helpers: str
) -> str:
    """`functions` is keyed by C name."""
    statuses = "\n".join(
        f"  TENSORIR_{status.name} = {status.value},{f' /* {note} */' * bool(note)}"
        for status, note in _STATUSES.items()
    )
    codes = [f"  TENSORIR_{x.upper()} = {code}," for code, x in enumerate(DTYPES, 1)]
    first = DTYPES.index("float8_e3m4")
    dtypes, float8 = "\n".join(codes[:first]), "\n".join(codes[first:])
    prototypes = "\n\n".join(_prototype(x, functions[x], gpu) for x in functions)
    return f"""\
{_FIRST_WORDS} for the target {_comment(target)}. Link with -lm -lpthread{" -ldl" * gpu}.
 *
 * A function checks its arguments and returns a TensorIRStatus. If that is not TENSORIR_OK and
 * `error` is not NULL, it stores a message there. All functions are thread-safe. */
#ifndef TENSORIR_MODULE_{library}
#define TENSORIR_MODULE_{library}

#include <stdint.h>

#ifndef TENSORIR_ABI_VERSION
#define TENSORIR_ABI_VERSION {C_VERSION}

enum TensorIRStatus {{
{statuses}
}};

enum TensorIRDType {{
{dtypes}
}};

typedef struct TensorIRArray {{
  void *data;             /* the first element; for CUDA, in a device's memory */
  int32_t dtype;          /* a TensorIRDType */
  int32_t ndim;
  const int64_t *shape;
  const int64_t *strides; /* in elements; NULL if contiguous and row-major */
}} TensorIRArray;

typedef struct TensorIRError {{
  char message[{MESSAGE_BYTES}];
}} TensorIRError;

#elif TENSORIR_ABI_VERSION != {C_VERSION}
#error "This header and an earlier one are for different versions of tensorir's ABI."
#endif

/* More values of TensorIRDType, which an earlier header of the same ABI may lack. */
#ifndef TENSORIR_HAS_FLOAT8
#define TENSORIR_HAS_FLOAT8
enum {{
{float8}
}};
#endif

#ifdef __cplusplus
extern "C" {{
#endif

/* The TENSORIR_ABI_VERSION of the library that was linked. */
int32_t tensorir_{library}_abi_version(void);

/* Checks that this machine can run the module. Every function calls this first. */
int32_t tensorir_{library}_check(TensorIRError *error);

/* Sets the thread count (1 to 1024) of parallel CPU loops, overriding TENSORIR_NUM_THREADS. */
int32_t tensorir_{library}_set_threads(int32_t count, TensorIRError *error);

{prototypes}

#ifdef __cplusplus
}}
#endif
{helpers}#endif
"""


def _prototype(symbol: str, signature: Signature, gpu: bool) -> str:
    lines, taken = [], set()
    for position, param in enumerate(signature.params):
        name = f"arg_{c_word(param.name)}"  # The prefix keeps it from being a keyword or a macro.
        while name in taken:
            name += str(position)
        taken.add(name)
        kind = "const TensorIRArray *" if isinstance(param, Buffer) else _C_TYPES[wide(param.dtype)]
        lines.append((kind + name, _describe(param, position in signature.written)))
    if signature.returns is not VOID:
        lines.append((f"{_C_TYPES[wide(signature.returns)]}*result", "or NULL"))
    if gpu:
        lines.append(("void *stream", "a cudaStream_t, or NULL"))
    listed = "".join(f"    {line}, /* {_comment(note)} */\n" for line, note in lines)
    return f"int32_t {symbol}(\n{listed}    TensorIRError *error);"


def _describe(param: Buffer | Var, is_written: bool) -> str:
    if isinstance(param, Var):
        return "not checked" if param.dtype is HANDLE else param.dtype
    notes = [f"{'output' if is_written else 'input'}: {param.dtype} {show_sizes(param.shape)}"]
    notes += [f"strides {show_sizes(param.strides)}"] * bool(param.strides)
    return ", ".join(notes + [f"aligned to {param.align}"] * (param.align > 1))


def _comment(text: str) -> str:
    """Sanitize text so that it cannot open or close a C comment."""
    plain = re.sub(r"[^ -~]|[\\?]", "_", text)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)", " ", plain)
