"""Emit run-time CPU feature detection, so that a missing feature is an error, not a SIGILL."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

from tensorir.codegen.llvm.writer import Function, Value, zero_unless
from tensorir.ir import BOOL, INT32, INT64, DType

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x8000_0000
_OSXSAVE = 1 << 27
# The registers that the operating system must save, as bits of XCR0.
_YMM, _ZMM, _TILES, _APX = 0x6, 0xE6, 0x6_0000, 0x8_0000

# (CPUID leaf, subleaf, register, required XCR0 bits) -> each feature's name and bit.
_X86 = {
    (1, 0, _ECX, 0): "sse3 0 pclmul 1 ssse3 9 cx16 13 sse4.1 19 sse4.2 20 crc32 20 movbe 22 "
    "popcnt 23 aes 25",
    (1, 0, _ECX, _YMM): "fma 12 avx 28 f16c 29",
    (7, 0, _EBX, 0): "bmi 3 bmi2 8 adx 19 sha 29",
    (7, 0, _EBX, _YMM): "avx2 5",
    (7, 0, _EBX, _ZMM): "avx512f 16 avx512dq 17 avx512ifma 21 avx512cd 28 avx512bw 30 avx512vl 31",
    (7, 0, _ECX, 0): "gfni 8",
    (7, 0, _ECX, _YMM): "vaes 9 vpclmulqdq 10",
    (7, 0, _ECX, _ZMM): "avx512vbmi 1 avx512vbmi2 6 avx512vnni 11 avx512bitalg 12 "
    "avx512vpopcntdq 14",
    (7, 0, _EDX, _ZMM): "avx512vp2intersect 8 avx512fp16 23",
    (7, 0, _EDX, _TILES): "amx-bf16 22 amx-tile 24 amx-int8 25",
    (7, 1, _EAX, 0): "sha512 0 sm3 1 sm4 2 cmpccxadd 7",
    (7, 1, _EAX, _YMM): "avxvnni 4 avxifma 23",
    (7, 1, _EAX, _ZMM): "avx512bf16 5",
    (7, 1, _EAX, _TILES): "amx-fp16 21",
    (7, 1, _EDX, _YMM): "avxvnniint8 4 avxneconvert 5 avxvnniint16 10",
    (7, 1, _EDX, _ZMM): "avx10.1 19",
    (7, 1, _EDX, _TILES): "amx-complex 8",
    (7, 1, _EDX, _APX): "egpr 21 push2pop2 21 ppx 21 ndd 21 ccmp 21 nf 21 cf 21 zu 21",
    (0x24, 0, _EBX, _ZMM): "avx10.2 1",  # the version number, which is 2 or 3
    (_EXTENDED + 1, 0, _ECX, 0): "sahf 0 lzcnt 5 sse4a 6 prfchw 8 tbm 21",
    (_EXTENDED + 1, 0, _ECX, _YMM): "xop 11 fma4 16",
}

# By architecture, Linux's AT_HWCAP (16) or AT_HWCAP2 (26) -> each feature's bit.
_AUXILIARY = {
    "aarch64": {
        16: "aes 3 sha2 6 crc 7 lse 8 fullfp16 10 rdm 12 jsconv 13 complxnum 14 rcpc 15 sha3 17 "
        "sm4 19 dotprod 20 sve 22 fp16fml 23 flagm 27",
        26: "sve2 1 fptoint 8 i8mm 13 bf16 14 sme 23 cssc 34 sve2p1 36 sme2 37 mops 43",
    },
    "riscv64": {16: "a 0 c 2 d 3 f 5 m 12 v 21"},
}

_LEAST_LENGTH = 128  # in bits, of a register of RISC-V's "v"
_VECTOR_BITS = """
define i64 @tensorir_vector_bits() noinline optnone nounwind
    "target-cpu"="generic-rv64" "target-features"="+m,+a,+f,+d,+v" {
  %words = call i64 @llvm.vscale.i64()
  %bits = shl i64 %words, 6
  ret i64 %bits
}
"""


def feature_tests(code: Function, arch: str, wanted: frozenset[str]) -> dict[str, Value]:
    """Emit a test for each wanted feature that can be detected at run time."""
    tests = _x86_tests(code, wanted) if arch == "x86_64" else _linux_tests(code, arch, wanted)
    return dict(sorted(tests, key=lambda test: test[0]))


def _bits(listed: str, wanted: frozenset[str]) -> list[tuple[str, int]]:
    words = listed.split()
    pairs = zip(words[::2], words[1::2], strict=True)
    return [(name, 1 << int(bit)) for name, bit in pairs if name in wanted]


def _linux_tests(code: Function, arch: str, wanted: frozenset[str]) -> Iterator[tuple[str, Value]]:
    for key, listed in _AUXILIARY[arch].items():
        word = code.call_c(INT64, "getauxval", f"i64 {key}")
        tests = {name: (word & bit).compare("!=", 0) for name, bit in _bits(listed, wanted)}
        yield from tests.items()
        if "v" in tests:
            yield from _length_tests(code, tests["v"], wanted)


def _length_tests(
    code: Function, has_vectors: Value, wanted: frozenset[str]
) -> Iterator[tuple[str, Value]]:
    """Check RISC-V's vector length: code for longer registers would silently skip lanes."""
    lengths = [int(found[1]) for name in wanted if (found := re.fullmatch(r"zvl(\d+)b", name))]
    if (longest := max(lengths, default=0)) <= _LEAST_LENGTH:
        return
    function = code.module.declare("tensorir_vector_bits", "i64", "")
    yield f"zvl{longest}b", _call_if(has_vectors, INT64, function) >= longest


def _call_if(condition: Value, dtype: DType, function: str, *args: str) -> Value:
    """Emit a call that would trap unless `condition` holds. Where it does not, the result is 0."""
    return zero_unless(condition, lambda: condition.code.call(dtype, function, args))


def helpers(arch: str, wanted: frozenset[str]) -> list[str]:
    """Helper modules that the feature tests call. They set their own target features."""
    return [_VECTOR_BITS] if arch == "riscv64" and "v" in wanted else []


def _x86_tests(code: Function, wanted: frozenset[str]) -> Iterator[tuple[str, Value]]:
    word, four = DType("uint32"), "{ i32, i32, i32, i32 }"

    @cache
    def cpuid(leaf: int, subleaf: int) -> list[Value]:
        numbers = f"{code.constant(leaf, word)}, i32 {subleaf}"
        constraints = "={ax},={bx},={cx},={dx},{ax},{cx}"
        result = code.raw(f'call {four} asm "cpuid", "{constraints}"({numbers})')
        registers = [code.value(word, f"extractvalue {four} {result}, {i}") for i in range(4)]
        if leaf in (0, _EXTENDED):
            return registers
        exists = cpuid(leaf & _EXTENDED, 0)[_EAX] >= leaf
        return [exists.select(register, 0) for register in registers]

    @cache
    def saved_state() -> Value:
        can_ask = (cpuid(1, 0)[_ECX] & _OSXSAVE).compare("!=", 0)
        return _call_if(can_ask, INT32, 'asm sideeffect "xgetbv", "={ax},{cx},~{dx}"', "i32 0")

    for (leaf, subleaf, register, state), listed in _X86.items():
        for name, bit in _bits(listed, wanted):
            is_saved = code.constant(1, BOOL)
            if state:
                is_saved = (saved_state() & state).compare("==", state)
            yield name, is_saved & (cpuid(leaf, subleaf)[register] & bit).compare("!=", 0)
