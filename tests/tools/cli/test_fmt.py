import codecs
import re
import textwrap
from pathlib import Path

import pytest

from tensorir import assert_structural_equal, parse

ROOT = Path(__file__).parents[3]
UNTIDY = '''"""My kernels."""
from tensorir.script import tir as T   # the language

@T.prim_func
def sums(a: T.handle,   # the matrix
         S: T.Buffer((8,))):
    """Of each row.

    # not a comment
    """
    A = T.match_buffer(a, (8,8))
    # every cell
    for i in range(8):  # rows
      for k in T.serial(8):  # columns
        with T.block("#S"):
            vi = T.axis.S(8, i)
            vk = T.axis.R(8, k)  # reduced
            with T.init(): S[vi]=0  # \u00e9mpty

            # accumulate
            S[vi]+=A[vi,vk]
    Spare = T.alloc_buffer((8,))  # moves up
    if S[0] > 0:
        Spare[0] = 1
    else:  # negative
        Spare[0] = 2
    # the end

if __name__ == "__main__":
    print( sums )  # mine
'''
TIDY = '''"""My kernels."""
from tensorir.script import tir as T   # the language

@T.prim_func
def sums(A: T.Buffer((8, 8), "float32"), S: T.Buffer((8,), "float32")):  # the matrix
    """Of each row.

    # not a comment
    """
    Spare = T.alloc_buffer((8,))  # moves up
    # every cell
    for i, k in T.grid(8, 8):  # rows  # columns
        with T.block("#S"):
            vi, vk = T.axis.remap("SR", [i, k])  # reduced
            T.reads(A[vi, vk])
            T.writes(S[vi])
            with T.init():  # \u00e9mpty
                S[vi] = T.float32(0.0)

            # accumulate
            S[vi] = S[vi] + A[vi, vk]
    if S[0] > T.float32(0.0):
        Spare[0] = T.float32(1.0)
    else:
        # negative
        Spare[0] = T.float32(2.0)
    # the end

if __name__ == "__main__":
    print( sums )  # mine
'''


def test_remarks_stay_with_their_statements(tensorir):
    assert tensorir("fmt", UNTIDY) == (0, TIDY, "")
    assert tensorir("fmt - --json", TIDY).json["changed"] == []


def test_between_dialects_and_back(tensorir):
    new = tensorir("fmt --dialect s_tir", TIDY).out
    assert "import tirx as T" in new and "T.sblock_alloc_buffer((8,))  # moves up" in new
    assert tensorir("fmt", new).out == new
    assert tensorir("fmt --dialect classic", new).out == TIDY


@pytest.mark.parametrize("name", ["classic.tir", "s_tir.tir", "classic.printed", "s_tir.printed"])
@pytest.mark.parametrize("fmt", ["fmt", "fmt --expand"])
def test_no_comment_is_lost_wherever_it_stands(tensorir, name, fmt):
    lines = (ROOT / "tests/script/samples" / name).read_text().splitlines()
    text = "".join(f"# <a{n}>\n{line}  # <b{n}>\n" for n, line in enumerate(lines))
    done = tensorir(fmt, text)
    assert sorted(re.findall(r"<[ab]\d+>", done.out)) == sorted(re.findall(r"<[ab]\d+>", text)), (
        done.err
    )
    assert_structural_equal(parse(done.out), parse(text))
    assert tensorir("fmt", done.out).out == done.out


def test_a_class_keeps_its_name_and_a_selection_its_margin(tensorir):
    text = textwrap.dedent("""\
        @I.ir_module
        class Mine:
            @staticmethod
            @T.prim_func(private=True)
            def one() -> T.int32:
                return 1

            @T.prim_func
            def main(A: T.Buffer((1,), "int32")):
                A[0] = Mine.one()
        """)
    for variant in text, textwrap.indent(text, "    "):
        assert tensorir("fmt", variant) == (0, variant, "")


@pytest.mark.parametrize(
    "line",
    [
        "A[0] = N",
        "clear(A)",
        "A[0] = A[2 * 3]",
        "A[0] = A.shape[0]",
        "if False: A[0] = 1",
        "assert True, 'sure'",
        "B = T.alloc_buffer(8, annotations={'why': 1})",
        "for x in [1, 2]: A[x] = 0",
        "for N in range(N): A[N] = 0",
    ],
)
def test_text_that_the_parser_evaluates_is_kept_unless_it_is_expanded(tensorir, line):
    text = f"N = 8\ndef clear(X): X[0] = 0\n@T.prim_func\ndef f(A: T.Buffer((8,))):\n    {line}\n"
    assert tensorir("fmt", text) == (0, text, "")
    expanded = tensorir("fmt --expand", text).out
    assert line not in expanded and expanded.startswith("N = 8\ndef clear")


WITH_CONSTANTS = """\
import math
from tensorir.script import tir as T
N = 256   # rows

@T.macro
def clear(X, i):
    with T.block("clear"):
        X[i] = 0.0

{}

@T.prim_func
def plain(A: T.Buffer((8,), "float32")):
    A[0] = {}
"""
LOOSE = '''\
@T.prim_func
def f( A : T.Buffer( (N,N) , dtype = "float32" ) ,
       S:T.Buffer((N,))): # sums
  """Of rows.

     Twice."""
  B=T.alloc_buffer((N*2,))  \x20
  for i in range(N) :
          # first
          clear(S,i)
          for k in range(0x10) :
            with T.block(f"S{N:>3}"):
              T.reads(A[i ,0 : N],S[i])
              S[i]+=- A[i,k]*1e-3-(S[i]   # inside
                                   *-2)
            # after
  # last
  B[0] = S[0] if not(N>1) else T . abs(S[N-1])'''
SPACED = '''\
@T.prim_func
def f(A: T.Buffer((N, N), dtype="float32"),
      S: T.Buffer((N,))):  # sums
    """Of rows.

     Twice."""
    B = T.alloc_buffer((N * 2,))
    for i in range(N):
        # first
        clear(S, i)
        for k in range(0x10):
            with T.block(f"S{N:>3}"):
                T.reads(A[i, 0:N], S[i])
                S[i] += -A[i, k] * 1e-3 - (S[i]  # inside
                                           * -2)
            # after
    # last
    B[0] = S[0] if not (N > 1) else T.abs(S[N - 1])'''


def test_a_kernel_that_uses_constants_and_macros_is_respaced(tensorir):
    tidy = WITH_CONSTANTS.format(SPACED, "T.float32(1.0)")
    assert tensorir("fmt", WITH_CONSTANTS.format(LOOSE, 1)) == (0, tidy, "")
    assert tensorir("fmt --check", tidy).status == 0
    new = tensorir("fmt --dialect s_tir", tidy).out
    assert "T.block" not in new and "T.sblock_alloc_buffer((N * 2,))" in new
    assert new.count("@T.prim_func(s_tir=True)") == 2
    assert tensorir("fmt --dialect classic", new) == (0, tidy, "")


def test_a_file_that_would_mean_something_else_is_left_alone(tensorir):
    text = "range = T.parallel\n@T.prim_func\ndef f(A: T.Buffer((8,))):\n    for i in T.serial(8): A[i] = 0"
    done = tensorir("fmt", text)
    assert (done.status, done.out) == (1, "") and "would change the program" in done.err


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_BE, "utf-16-be")],
)
def test_write_keeps_the_encoding_line_ends_mode_and_link(tensorir, mark, encoding):
    (real := Path("real.py")).write_bytes(mark + UNTIDY.replace("\n", "\r\n").encode(encoding))
    real.chmod(0o775)
    (link := Path("link.py")).symlink_to(real)
    assert tensorir("fmt --write link.py") == (0, "", "")
    assert real.read_bytes() == mark + TIDY.replace("\n", "\r\n").encode(encoding)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o775
    assert sorted(Path().iterdir()) == [link, real]


def test_check_goes_through_every_file_and_changes_none(tensorir):
    for name, text in {"broken.py": "def f(:", "tidy.py": TIDY, "untidy.py": UNTIDY}.items():
        Path(name).write_text(text, encoding="utf-8")
    done = tensorir("fmt --check --json broken.py tidy.py untidy.py")
    assert done.status == 1 and done.json["changed"] == ["untidy.py"]
    assert [(e["file"], e["line"]) for e in done.json["errors"]] == [
        ("broken.py", 1),
        ("untidy.py", 5),
    ]
    assert Path("untidy.py").read_text(encoding="utf-8") == UNTIDY
