"""Tensor cores through CUDA's wmma functions, under the names that TVM gives these intrinsics."""

from __future__ import annotations

import itertools

from tensorir.intrinsics.cuda import tiles
from tensorir.intrinsics.cuda.tiles import SHORT, Tile, suffix

_PRODUCTS = ("float16", "float32"), ("float16", "float16"), ("int8", "int32")
_SCOPES = "shared", "shared.dyn", "global"
_FEATURE = "sm_75"


def get_wmma_intrin_group(
    load_scope: str, store_scope: str, in_dtype: str, out_dtype: str, trans_b: bool
) -> dict[str, str]:
    """The names of the intrinsics for one product: init, load_a, load_b, compute and store."""
    tiles.require_choice("the types", (in_dtype, out_dtype), _PRODUCTS)
    tiles.require_choice("load_scope", load_scope, _SCOPES)
    tiles.require_choice("store_scope", store_scope, _SCOPES)
    return {
        "init": _fill_name(out_dtype),
        "load_a": _load_name(in_dtype, "a", False, load_scope),
        "load_b": _load_name(in_dtype, "b", trans_b, load_scope),
        "compute": _product_name(in_dtype, out_dtype, trans_b),
        "store": _store_name(out_dtype, store_scope),
    }


def _fill_name(dtype: str) -> str:
    return f"wmma_fill_16x16x16_{SHORT[dtype]}"


def _load_name(dtype: str, role: str, is_transposed: bool, scope: str) -> str:
    return f"wmma_load_16x16x16_{SHORT[dtype]}_{role}{'_trans' * is_transposed}_{suffix(scope)}"


def _product_name(operand: str, result: str, is_transposed: bool) -> str:
    return f"wmma_sync_16x16x16_{SHORT[operand] * 2}{SHORT[result]}{'_trans' * is_transposed}"


def _store_name(dtype: str, scope: str) -> str:
    return f"wmma_store_16x16x16_{SHORT[dtype]}_{suffix(scope)}"


def _fragment(tile: Tile) -> str:
    return f"{tile.name}.data, 16, 16, 16, {tile.number}"


def _register_accumulator(dtype: str) -> None:
    c = Tile("C", dtype, "wmma.accumulator")
    call = f"T.tvm_fill_fragment({_fragment(c)}, T.{dtype}(0))"
    tiles.register(_fill_name(dtype), [c], call, _FEATURE)
    for scope in _SCOPES:
        to = Tile("D", dtype, scope)
        call = f'T.tvm_store_matrix_sync({_fragment(c)}, D.access_ptr("w"), D_row, "row_major")'
        tiles.register(_store_name(dtype, scope), [c, to], call, _FEATURE)


def _register_loads(dtype: str) -> None:
    for role, is_transposed, scope in itertools.product("ab", (False, True), _SCOPES):
        source, to = Tile("S", dtype, scope), Tile("F", dtype, f"wmma.matrix_{role}", is_transposed)
        call = f'T.tvm_load_matrix_sync({_fragment(to)}, S.access_ptr("r"), S_row, "{to.order}")'
        name = _load_name(dtype, role, is_transposed, scope)
        tiles.register(name, [source, to], call, _FEATURE)


def _register_product(operand: str, result: str, is_transposed: bool) -> None:
    a = Tile("A", operand, "wmma.matrix_a", False)
    b = Tile("B", operand, "wmma.matrix_b", is_transposed)
    c = Tile("C", result, "wmma.accumulator")
    call = f"T.tvm_mma_sync({', '.join(f'{x.name}.data, {x.number}' for x in (c, a, b, c))})"
    name = _product_name(operand, result, is_transposed)
    tiles.register(name, [a, b, c], call, _FEATURE)


for _operand in ("float16", "int8"):
    _register_loads(_operand)
for _operand, _result in _PRODUCTS:
    _register_accumulator(_result)
    _register_product(_operand, _result, False)
    _register_product(_operand, _result, True)
