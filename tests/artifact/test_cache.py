import os
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest
from support.gpu import needs_opencl

import tensorir
from tensorir import ArgumentError, BuildError, KernelError, version
from tensorir.artifact import cache
from tensorir.driver import build as driver

GATHER = """
@T.prim_func
def main(a: T.handle, At: T.Buffer((2,), "int32"), B: T.Buffer((2,))):
    n = T.int32()
    A = T.match_buffer(a, (n,))
    for i in T.parallel(2):
        B[i] = A[At[i]] + 1.0
"""


class Cache:
    """A cache, and a stand-in for the compiler's source."""

    def __init__(self, root, monkeypatch):
        self.folder, self.source = root / "cache/builds", root / "compiler/code.py"
        self.misses, self._patch = 0, monkeypatch.setattr
        self.source.parent.mkdir()
        self.source.write_text("old")
        monkeypatch.setenv("TENSORIR_CACHE", str(root / "cache"))
        monkeypatch.setattr(cache, "_COMPILER", self.source.parent)
        self.restart()
        lower = driver.lower

        def counted(*args, **options):
            self.misses += 1
            return lower(*args, **options)

        monkeypatch.setattr(driver, "lower", counted)

    def restart(self):
        self._patch(version, "IMPORTED_AT", self.source.stat().st_ctime_ns + 1)
        cache._compiler_digest.cache_clear()

    def edit(self):
        before = self.source.stat().st_ctime_ns
        while self.source.stat().st_ctime_ns == before:
            self.source.write_text("new")

    @property
    def entries(self):
        return sorted(self.folder.glob("*"))


@pytest.fixture
def kept(tmp_path, monkeypatch):
    yield Cache(tmp_path, monkeypatch)
    cache._compiler_digest.cache_clear()


def build(text=GATHER, *args, **options):
    return tensorir.build(tensorir.parse(text), *args, **options)


def result(kernel, at=(1, 0)):
    return kernel.apply(np.float32([1, 2]), np.int32(at)).tolist()


@pytest.mark.parametrize("target", ["llvm", pytest.param("opencl", marks=needs_opencl)])
def test_a_kernel_from_the_cache_is_like_a_new_one(kept, target):
    text = (
        GATHER
        if target == "llvm"
        else GATHER.replace("parallel(2", 'thread_binding(2, "blockIdx.x"')
    )
    first, second = build(text, target), build(text, target)
    assert kept.misses == 1
    assert result(second) == [3, 2]
    assert second.get_source() == first.get_source()
    with pytest.raises(KernelError, match="the index is 5, and the extent is 2"):
        result(second, (5, 0))
    with pytest.raises(ArgumentError, match='"At" expects shape'):
        result(second, (0,))


def test_whatever_changes_the_kernel_changes_the_key(kept, monkeypatch):
    build()
    assert result(build(GATHER.replace("1.0", "2.0"))) == [4, 3]
    build(GATHER.replace("At", "Where"))
    build(GATHER, check_bounds=False)
    build(GATHER, "llvm -num-cores=3")
    monkeypatch.setattr(version, "__version__", "0.0.0")
    kept.restart()
    build()
    kept.edit()
    kept.restart()
    build()
    assert kept.misses == len(kept.entries) == 7


@pytest.mark.parametrize("has_built", [False, True])
def test_a_process_whose_source_was_edited_stores_nothing(kept, has_built):
    if has_built:
        build(GATHER.replace("1.0", "2.0"))
    kept.edit()
    assert result(build()) == [3, 2]
    assert len(kept.entries) == has_built


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: b"",
        lambda x: x[:-1],
        lambda x: x[:-300] + bytes(300),
        lambda x: x[:16] + b"\x09" + x[17:],
    ],
    ids=["empty", "short", "zeroed", "newer"],
)
def test_a_damaged_entry_is_rebuilt(kept, damage):
    build()
    (entry,) = kept.entries
    entry.write_bytes(damage(entry.read_bytes()))
    assert result(build()) == result(build()) == [3, 2]
    assert kept.misses == 2


def test_the_entries_that_were_used_longest_ago_go_first(kept, monkeypatch):
    texts = [GATHER.replace("1.0", f"{n}.0") for n in range(3)]
    build(texts[0])
    build(texts[1])
    size = kept.entries[0].stat().st_size
    monkeypatch.setenv("TENSORIR_CACHE_MB", f"{2.5 * size / 1e6:f}")
    abandoned, foreign = kept.folder / f".{'0' * 16}.partial", kept.folder / "notes"
    for path in abandoned, foreign, *kept.entries:
        path.touch()
        os.utime(path, (time.time() - 4000,) * 2)
    for n in 0, 2, 0, 2:
        build(texts[n])
    assert (kept.misses, len(kept.entries)) == (3, 3)
    assert foreign.exists()
    assert not abandoned.exists()
    monkeypatch.setenv("TENSORIR_CACHE_MB", "lots")
    with pytest.raises(BuildError, match="TENSORIR_CACHE_MB must be a number"):
        build()


@pytest.mark.parametrize("obstacle", ["off", "a file", "shared", "full"])
def test_without_a_usable_folder_every_build_is_new(kept, monkeypatch, obstacle):
    def refuse(*args):
        raise OSError("No space left on device")

    if obstacle == "off":
        monkeypatch.setenv("TENSORIR_CACHE", "off")
    elif obstacle == "a file":
        kept.folder.parent.write_text("")
    elif obstacle == "shared":
        kept.folder.mkdir(parents=True)
        kept.folder.chmod(0o777)
    else:
        monkeypatch.setattr(os, "replace", refuse)
    assert result(build()) == result(build()) == [3, 2]
    assert (kept.misses, kept.entries) == (2, [])


def test_a_warning_is_given_again(kept):
    scatter = GATHER.replace("B[i] = A[At[i]]", "B[At[i]] = T.Cast('float32', i)")
    with warnings.catch_warnings(action="ignore"):
        build(scatter)
    with pytest.warns(UserWarning, match="runs serially") as given:
        build(scatter)
    assert [warning.filename for warning in given] == [__file__]
    assert kept.misses == 1


def test_processes_share_the_cache_and_may_write_at_once(tmp_path):
    code = f"""
import sys, numpy as np, tensorir
from tensorir.artifact import cache
from tensorir.driver import build as driver
cache._COMPILER /= "target"  # Less source to read.
if sys.argv[1] == "later":
    driver.lower = None
for n in range(4):
    kernel = tensorir.build(tensorir.parse({GATHER!r}.replace("1.0", f"{{n}}.0")))
    assert kernel.apply(np.float32([1]), np.int32([0, 0]))[0] == 1 + n
"""

    def start(when):
        environment = {**os.environ, "TENSORIR_CACHE": "", "XDG_CACHE_HOME": str(tmp_path)}
        return subprocess.Popen([sys.executable, "-c", code, when], env=environment)

    assert [child.wait() for child in [start("first"), start("first")]] == [0, 0]
    assert start("later").wait() == 0
    assert len(list(tmp_path.glob("tensorir/builds/*"))) == 4


def test_the_key_tells_one_nan_from_another():
    assert cache._digest(float("nan")) != cache._digest(-float("nan"))
