"""An annotation that changes results is honoured or refused."""

import pickle

import llvmlite.binding as llvm
import numpy as np
import pytest
from lowering.gpu.programs import assert_right, kernel, source, threaded
from support.gpu import each_dialect, needs_cxx, needs_nvrtc, runner
from support.tools import needs_programs

import tensorir


def scaling(factor=3.0, name="scale"):
    return f"define float @{name}(float %x) {{\n%y = fmul float %x, {factor}\nret float %y\n}}"


def importing(*values, call='B[i] = T.call_extern("float32", "scale", A[i])'):
    attrs = "".join(f'T.attr(0, "pragma_import_llvm", {value!r})\n' for value in values)
    return kernel(f"{attrs}for i in range(4):\n {call}", A="4", B="4")


def result(run):
    run(np.float32([0, 1, 2, 3]), b := np.zeros(4, "float32"))
    return b.tolist()


@pytest.mark.parametrize("owner", ["loop", "block"])
def test_a_schedule_imports_a_micro_kernel(owner):
    text = """
        @factor = global float 3.0
        declare float @fabsf(float)
        define fastcc void @update(ptr %to, ptr %from) #0 {
          %x = load float, ptr %from
          %f = load float, ptr @factor
          %negated = fneg float %x
          %size = call float @fabsf(float %negated)
          %y = fmul float %size, %f
          store float %y, ptr %to
          call void asm sideeffect "nop", ""()
          ret void
        }
        attributes #0 = { "target-cpu"="skylake-avx512" }
    """
    call = 'T.call_extern("int32", "update", T.address_of(B[i]), T.address_of(A[i]))'
    sch = tensorir.Schedule(importing(call=f'with T.block("B"):\n  {call}'))
    block = sch.get_block("B")
    sch.annotate(block if owner == "block" else sch.get_loops(block)[0], "pragma_import_llvm", text)
    assert result(tensorir.build(sch.mod)) == [0, 3, 6, 9]


def test_an_import_comes_before_the_c_library_only_for_extern_calls():
    call = 'B[i] = T.call_pure_extern("float32", "sinf", A[i]) + T.sin(A[i])'
    built = tensorir.build(importing(*[scaling(name="sinf")] * 2, call=call))
    np.testing.assert_allclose(result(built), 3 * np.arange(4) + np.sin(np.arange(4)), 1e-6)


@pytest.mark.parametrize("suffix", [".ll", ".bc"])
def test_a_file_is_read_by_each_build_and_kept_in_a_pickle(suffix, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORIR_CACHE", str(tmp_path / "cache"))
    path = tmp_path / f"scale{suffix}"
    for factor in 2.0, 3.0:
        text = scaling(factor)
        path.write_bytes(
            text.encode() if suffix == ".ll" else llvm.parse_assembly(text).as_bitcode()
        )
        built = tensorir.build(importing(str(path)))
        assert result(built)[1] == factor
    stored = pickle.dumps(built)
    path.unlink()
    with pytest.raises(tensorir.BuildError, match=r"cannot read .*scale"):
        tensorir.build(importing(str(path)))
    # Another release compiles the stored script again.
    monkeypatch.setattr(tensorir.artifact.cache, "fingerprint", lambda *inputs: "")
    assert result(pickle.loads(stored))[1] == 3


@needs_programs("cc", install="apt-get install gcc")
def test_an_exported_library_contains_the_import(tmp_path):
    tensorir.build(importing(scaling())).export_library(tmp_path / "scale.so")
    assert result(tensorir.load_module(tmp_path / "scale.so")) == [0, 3, 6, 9]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["define float @scale("], "does not compile"),
        (
            ["define float @scale(float %x) {\n%y = fadd float %y, %x\nret float %y }"],
            "not compile",
        ),
        ([scaling(2.0), scaling(3.0)], "do not link.*scale"),
        ([scaling(name="main")], 'both .* define "main"'),
        ([scaling().replace("float", "double")], r"type double \(double\), but .* float \(float\)"),
        (["define void @scale(float %x) { ret void }"], "has the type void"),
        ([f'target triple = "wasm32"\n{scaling()}'], "is for wasm32"),
        ([f"declare void @absent()\n{scaling()}"], '"absent", which is not loaded'),
        ([1], "must be a string"),
    ],
)
def test_a_bad_import_is_an_error(values, cause):
    with pytest.raises(tensorir.BuildError, match=cause):
        tensorir.build(importing(*values))


def test_damaged_bitcode_is_an_error(tmp_path):
    (path := tmp_path / "scale.bc").write_bytes(llvm.parse_assembly(scaling()).as_bitcode()[:200])
    with pytest.raises(tensorir.BuildError, match="not valid LLVM bitcode"):
        tensorir.build(importing(str(path)))


def annotated(key, value=1, body="B[i] = A[i]"):
    return threaded(
        f'for i in tx(4):\n with T.attr(0, "{key}", {value!r}):\n  {body}', A="4", B="4"
    )


@each_dialect
def test_a_gpu_imports_c(target):
    text = "#define A 3\n" + "__device__ " * (target == "cuda")
    text += "float scale(float x) { return A * x; }"
    program = annotated(
        "pragma_import_c", text, 'B[i] = T.call_pure_extern("float32", "scale", A[i])'
    )
    assert result(runner(program, target)) == [0, 3, 6, 9]
    if target == "cuda" and not needs_nvrtc.args[0]:
        assert tensorir.build(program, "cuda").get_binary()


@pytest.mark.parametrize(
    ("key", "target"),
    [("pragma_import_c", "llvm"), ("pragma_import_llvm", "cuda"), ("pragma_import_llvm", "npu")],
)
def test_an_import_for_another_target_is_refused(key, target):
    with pytest.raises(tensorir.BuildError, match=f'cannot honour the annotation "{key}"'):
        tensorir.build(annotated(key, ""), target)


@pytest.mark.parametrize(
    "key", ["pragma_debug_skip_region", "volatile_scope", "buffer_bind_scope", "storage_scope"]
)
def test_an_annotation_that_changes_results_is_refused(key):
    for step in tensorir.build, tensorir.lower:
        with pytest.raises(tensorir.BuildError, match=f'"{key}" would change the results'):
            step(annotated(key, "shared"), "cuda")


@needs_cxx
def test_asynchronous_scopes_complete_their_copies_at_once():
    program = threaded(
        """
        S = T.alloc_buffer((4,), "float32", scope="shared")
        for i in tx(4):
            with T.attr(0, "async_commit_queue_scope", 0), T.attr(0, "async_scope", 1):
                S[i] = A[i]
            with T.attr(0, "async_wait_queue_scope", 0), T.attr(0, "async_wait_inflight_count", 0):
                B[i] = S[i]
        """,
        A="4", B="4",
    )  # fmt: skip
    assert "cp.async" not in source(program)
    assert_right(program)
