"""Call the C library for the rare arguments that the inline code does not cover."""

from collections.abc import Sequence

from tensorir.codegen.llvm.writer import Module, Value, llvm_type, when
from tensorir.ir import BOOL, FLOAT32, DType

# Nothing reads errno. LLVM would evaluate a known function itself, and may round differently.
_PURE = "nounwind willreturn memory(none)"


def call(name: str, *args: Value) -> Value:
    """One call for each lane."""
    code, dtype = args[0].code, args[0].dtype
    symbol = _declare(code.module, name, dtype.scalar, len(args))
    lanes = ([x.lane(i) for x in args] for i in range(dtype.lanes))
    return code.vector([code.call(dtype.scalar, symbol, lane) for lane in lanes])


def call_where(is_rare: Value, name: str, args: Sequence[Value], otherwise: Value) -> Value:
    """The C function's value in the lanes where `is_rare` holds, and `otherwise` in the rest."""
    code, dtype = otherwise.code, otherwise.dtype
    is_rare = is_rare.frozen()  # Lanes that are masked off or uninitialized may decide the branch.
    is_any = is_rare if dtype.lanes == 1 else code.call(BOOL, "@llvm.vector.reduce.or", [is_rare])
    before = code.block
    with when(is_any.intrinsic("expect", 0), "rare"):
        if dtype.lanes == 1:
            result = _vectorizable_call(name, args)
        else:
            symbol = _define_loop(code.module, name, dtype, len(args))
            mask = is_rare.convert("sext", f"int{dtype.bits}")
            result = code.call(dtype, symbol, [mask, otherwise, *args])
        taken = code.block
    incoming = f"[{result.text}, %{taken}], [{otherwise.text}, %{before}]"
    return code.value(dtype, f"phi {llvm_type(dtype)} {incoming}")


def _vectorizable_call(name: str, args: Sequence[Value]) -> Value:
    """A scalar call. LLVM vectorizes a loop around it only if it names a masked vector variant."""
    code, dtype = args[0].code, args[0].dtype
    lanes = code.module.target.vector_bits // dtype.bits
    if lanes < 2:
        return call(name, *args)
    symbol = _declare(code.module, name, dtype, len(args))
    variant = _define_variant(code.module, name, dtype.with_lanes(lanes), len(args))
    mangled = f"_ZGV_LLVM_M{lanes}{'v' * len(args)}_{_c_name(name, dtype)}({variant[1:]})"
    instruction = f"call {llvm_type(dtype)} {symbol}({', '.join(map(str, args))})"
    return code.value(dtype, f'{instruction} "vector-function-abi-variant"="{mangled}"')


def _define_variant(module: Module, name: str, dtype: DType, count: int) -> str:
    """It is called in every iteration. It is weak, because the optimiser would delete an internal
    function before the loop vectorizer adds the first call."""
    loop = _define_loop(module, name, dtype, count)
    vector, wide = llvm_type(dtype), f"<{dtype.lanes} x i{dtype.bits}>"
    mask = f"<{dtype.lanes} x i1> %mask"
    parameters = ", ".join(f"{vector} %x{n}" for n in range(count))
    definition = f"""\
define weak_odr hidden {vector} {loop}.masked({parameters}, {mask}) {_PURE} #0 {{
entry:
  %is_any = call i1 @llvm.vector.reduce.or({mask})
  br i1 %is_any, label %rare, label %usual
rare:
  %wide = sext {mask} to {wide}
  %result = call {vector} {loop}({wide} %wide, {vector} %x0, {parameters})
  ret {vector} %result
usual:
  ret {vector} %x0
}}
"""
    _define_once(module, definition)
    return f"{loop}.masked"


def _define_once(module: Module, definition: str) -> None:
    if definition not in module.definitions:
        module.definitions.append(definition)


def _c_name(name: str, scalar: DType) -> str:
    return name + "f" * (scalar is FLOAT32)


def _declare(module: Module, name: str, scalar: DType, count: int) -> str:
    name, type_ = _c_name(name, scalar), llvm_type(scalar)
    return module.declare(name, type_, ", ".join([type_] * count), f"{_PURE} nobuiltin")


def _define_loop(module: Module, name: str, dtype: DType, count: int) -> str:
    """A function that replaces the masked lanes. It keeps the calls out of the kernel's loop."""
    symbol, callee = f"@tensorir_lanes.{name}.{dtype}", _declare(module, name, dtype.scalar, count)
    vector, scalar = llvm_type(dtype), llvm_type(dtype.scalar)
    word = f"i{dtype.bits}"
    mask = f"<{dtype.lanes} x {word}> %mask"
    parameters = ", ".join(f"{vector} %x{n}" for n in range(count))
    lanes = "\n".join(f"  %a{n} = extractelement {vector} %x{n}, i32 %i" for n in range(count))
    definition = f"""\
define internal {vector} {symbol}({mask}, {vector} %given, {parameters}) \
{_PURE} cold noinline optsize #0 {{
entry:
  br label %test
test:
  %i = phi i32 [0, %entry], [%following, %next]
  %old = phi {vector} [%given, %entry], [%new, %next]
  %flag = extractelement {mask}, i32 %i
  %is_set = icmp ne {word} %flag, 0
  br i1 %is_set, label %replace, label %next
replace:
{lanes}
  %value = call {scalar} {callee}({", ".join(f"{scalar} %a{n}" for n in range(count))})
  %replaced = insertelement {vector} %old, {scalar} %value, i32 %i
  br label %next
next:
  %new = phi {vector} [%old, %test], [%replaced, %replace]
  %following = add i32 %i, 1
  %continues = icmp ult i32 %following, {dtype.lanes}
  br i1 %continues, label %test, label %done
done:
  ret {vector} %new
}}
"""
    _define_once(module, definition)
    return symbol
