import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from support.fuzz import random_program

import tensorir
from tensorir import te

SAMPLES = Path(__file__).parents[1] / "script" / "samples"


def assert_same(a, b):
    tensorir.assert_structural_equal(a, b)
    assert type(a) is type(b) and a.script() == b.script()


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("sample", ["classic.tir", "s_tir.tir"])
def test_modules_and_their_functions(sample, clone):
    mod = tensorir.load(SAMPLES / sample)
    for program in mod, *mod.functions.values(), tensorir.IRModule({}, {"version": (1, "a")}):
        assert_same(clone(program), program)


@pytest.mark.parametrize("seed", range(5))
def test_lowered_programs(seed):
    lowered = tensorir.lower(tensorir.parse(random_program(seed)))
    assert_same(pickle.loads(pickle.dumps(lowered)), lowered)


def test_names_and_attributes_survive_in_another_process():
    A = te.placeholder((te.var("batch size"),), name="in.0")
    func = te.create_prim_func([A, te.compute(A.shape, lambda i: A[i] + 1, name="T")])
    echo = (
        "import pickle, sys; sys.stdout.buffer.write(pickle.dumps(pickle.load(sys.stdin.buffer)))"
    )
    run = subprocess.run(
        [sys.executable, "-c", echo], input=pickle.dumps(func), capture_output=True, check=True
    )
    back = pickle.loads(run.stdout)
    assert_same(back, func)
    assert [param.name for param in back.params] == ["in.0", "T"]
    assert back.params[0].shape[0].name == "batch size"
    assert (back.name, back.attrs) == ("main", func.attrs)
