"""Emit a module's functions in the two calling conventions of `tensorir.runtime.cpu.abi`."""

from tensorir.codegen.llvm import arithmetic, memory
from tensorir.codegen.llvm.aliasing import analyze_pointers
from tensorir.codegen.llvm.frame import Frame, Program
from tensorir.codegen.llvm.stmts import Statements
from tensorir.codegen.llvm.writer import Function, Module, llvm_type
from tensorir.errors import BuildError
from tensorir.ir import HANDLE, INT32, INT64, VOID, Buffer, IRModule, PrimFunc, Var
from tensorir.ir.call_sizes import with_size_parameters
from tensorir.runtime.cpu.abi import Outcome, implicit_sizes, wide


def write_module(
    lowered: IRModule, output: Module, source: IRModule
) -> tuple[Program, dict[str, str]]:
    """The LLVM module, and the packed symbol of each function that Python may call."""
    # Sizes follow the parameters either way, so this changes no native signature.
    lowered = with_size_parameters(lowered)
    program = Program(lowered, output, analyze_pointers(lowered, source))
    packed = {}
    for name, func in lowered.functions.items():
        is_public = not func.private or func is lowered.entry
        write_function(program, func, is_public)
        types = func.ret_type, *(var.dtype for var in _inputs(func))
        if is_public and all(dtype.lanes == 1 for dtype in types):
            packed[name] = write_packed(program, func)
    return program, packed


def _inputs(func: PrimFunc) -> list[Var]:
    inputs = [param.data if isinstance(param, Buffer) else param for param in func.params]
    if len(set(inputs)) < len(inputs):
        raise BuildError(f'two parameters of "{func.name}" have the same data pointer')
    return inputs + implicit_sizes(func)


def write_function(program: Program, func: PrimFunc, is_public: bool) -> None:
    frame = Frame(program, func, program.symbol(func.name))
    code = frame.code
    for var in _inputs(func):
        frame.define(var, code.register(var.dtype, var.name))
    parameters = frame.parameters(frame.values)
    result = None
    if func.ret_type is not VOID:
        result = code.register(HANDLE, "result")
        parameters.append(str(result))
        code.emit(f"store {llvm_type(func.ret_type)} zeroinitializer, {result}")
    Statements(frame, result).body(func.body)
    frame.finish(*parameters, internal=not is_public, inline=not is_public)


def write_packed(program: Program, func: PrimFunc) -> str:
    code = Function(program.output, program.output.symbol(f"packed_{func.name}"))
    outcome, slots = code.register(HANDLE, "outcome"), code.register(HANDLE, "slots")
    arguments = [outcome]
    for position, var in enumerate(_inputs(func)):
        slot = memory.offset(slots, INT64, code.constant(position, INT64))
        arguments.append(arithmetic.cast(var.dtype, slot.load(wide(var.dtype))))
    returned = func.ret_type
    result = [] if returned is VOID else [code.alloca(llvm_type(returned), "result")]
    status = code.call(INT32, program.symbol(func.name), [*arguments, *result])
    if result:
        value = result[0].load(returned)
        slot = code.value(HANDLE, f"getelementptr i8, {outcome}, i64 {Outcome.result.offset}")
        code.emit(f"store {arithmetic.cast(wide(returned), value)}, {slot}")
    code.emit(f"ret {status}")
    code.finish(outcome, slots, internal=False)
    return code.symbol.removeprefix("@")
