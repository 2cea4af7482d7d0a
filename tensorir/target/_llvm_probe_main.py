"""The child process of `tensorir.target.llvm_probe`. It runs as a script, and LLVM may abort it."""

import json
import re
import resource
import sys

import llvmlite.binding as llvm

# A machine that cannot compile this cannot compile kernels.
_SMALLEST_KERNEL = """
define double @square(ptr %p) {
  %x = load double, ptr %p
  %y = fmul double %x, %x
  ret double %y
}
"""


def _answer(text: str = "") -> None:
    print(f"answer:{text}", flush=True)


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
    builder.getModulePassManager().run(module, builder)


def _parse(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    return module


def _features(machine: llvm.TargetMachine, attributes: str, candidates: list[str]) -> list[str]:
    assembly = machine.emit_assembly(_parse(_SMALLEST_KERNEL, machine))
    if listed := re.search(r'\.attribute\s+5, "rv64(.*)"', assembly):
        return [re.sub(r"\d+p\d+$", "", name) for name in listed[1].split("_")]

    # llvmlite cannot list a CPU's features, but the inliner knows them: it inlines a function only
    # if the caller has every feature that the function requires.
    text = "@sink = global i32 0\n"
    for i, name in enumerate(candidates):
        wanted = f"{attributes},+{name}".lstrip(",")
        text += f'define internal void @f{i}() "target-features"="{wanted}" {{\n'
        text += "store volatile i32 0, ptr @sink\nret void }\n"
    calls = "".join(f"call void @f{i}()\n" for i in range(len(candidates)))
    module = _parse(f"{text}define void @caller() {{\n{calls}ret void }}", machine)
    _optimize(module, machine)
    left = {function.name for function in module.functions}
    return [name for i, name in enumerate(candidates) if f"f{i}" not in left]


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    request = json.load(sys.stdin)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    machine = llvm.Target.from_triple(request["triple"]).create_target_machine(
        cpu=request["cpu"],  # The CPU "help" prints the known CPUs and features.
        features=request["attributes"],
        abiname=request["abi"],
        reloc="pic",
        codemodel="small",
    )
    if request["question"] == "features":
        _answer(" ".join(_features(machine, request["attributes"], request["items"])))
    elif request["question"] == "disassemble":
        _answer(json.dumps(str(llvm.parse_bitcode(bytes.fromhex(request["items"][0])))))
    elif request["question"] == "compile":
        for text in request["items"]:
            module = _parse(text, machine)
            _optimize(module, machine)
            machine.emit_object(module)
            _answer()


if __name__ == "__main__":
    try:
        main()
    except RuntimeError as error:
        sys.exit(str(error))
