"""The syntax that differs between CUDA C and OpenCL C."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Space = Literal["global", "shared", "local"]


@dataclass(frozen=True)
class Dialect:
    """The syntax of one GPU language. Each string is a format string."""

    name: str
    types: Mapping[str, str]  # the in-memory types
    long_suffix: str
    float_suffix: str  # of a math function for float32
    spaces: Mapping[Space, str]  # the qualifier of a pointer
    kernel: str
    helper: str
    restrict: str
    shared: str
    aligned: str
    indices: Mapping[str, str]
    barrier: str
    claim: str  # whether this thread is the first to set the low half of `status[0]`
    preambles: Mapping[str, str]  # a type, or "always" -> the lines that a source starts with
    to_float: Mapping[str, str]  # from the 16-bit floats
    from_float: Mapping[str, str]
    from_double: Mapping[str, str]
    to_bits: Mapping[str, str]  # from each float, to the unsigned integer of its size
    from_bits: Mapping[str, str]
    popcount: Mapping[int, str]
    clz: Mapping[int, str]


CUDA = Dialect(
    name="CUDA",
    types={
        **{"int8": "signed char", "int16": "short", "int32": "int", "int64": "long long"},
        **{"uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned"},
        **{"uint64": "unsigned long long", "bool": "unsigned char"},
        **{"float16": "half", "bfloat16": "nv_bfloat16", "float32": "float", "float64": "double"},
    },
    long_suffix="ll",
    float_suffix="f",
    spaces={"global": "", "shared": "", "local": ""},
    kernel='extern "C" __global__ void __launch_bounds__({threads})',
    helper="static __device__ __forceinline__",
    restrict="__restrict__",
    shared="__shared__",
    aligned="__align__({})",
    indices={"blockIdx": "blockIdx.{axis}", "threadIdx": "threadIdx.{axis}"},
    barrier="__syncthreads()",
    claim="atomicCAS((int*)status, 0, number) == 0",
    preambles={
        "float16": "#include <cuda_fp16.h>",
        "bfloat16": "#include <cuda_bf16.h>",
        "wmma": "#include <mma.h>\nnamespace wmma = nvcuda::wmma;",
    },
    to_float={"float16": "__half2float", "bfloat16": "__bfloat162float"},
    from_float={"float16": "__float2half", "bfloat16": "__float2bfloat16"},
    from_double={"float16": "__double2half", "bfloat16": "__double2bfloat16"},
    to_bits={
        **{"float16": "__half_as_ushort({})", "bfloat16": "__bfloat16_as_ushort({})"},
        "float32": "__float_as_uint({})",
        "float64": "(unsigned long long)__double_as_longlong({})",
    },
    from_bits={
        **{"float16": "__ushort_as_half({})", "bfloat16": "__ushort_as_bfloat16({})"},
        **{"float32": "__uint_as_float({})", "float64": "__longlong_as_double({})"},
    },
    popcount={32: "__popc", 64: "__popcll"},
    clz={32: "__clz", 64: "__clzll"},
)

# Few devices compute in 16-bit floats, so those are stored as their bits in a ushort.
OPENCL = Dialect(
    name="OpenCL",
    types={
        **{"int8": "char", "int16": "short", "int32": "int", "int64": "long", "bool": "uchar"},
        **{"uint8": "uchar", "uint16": "ushort", "uint32": "uint", "uint64": "ulong"},
        **{"float16": "ushort", "bfloat16": "ushort", "float32": "float", "float64": "double"},
    },
    long_suffix="l",
    float_suffix="",
    spaces={"global": "__global ", "shared": "__local ", "local": ""},
    kernel="__kernel __attribute__((reqd_work_group_size({x}, {y}, {z}))) void",
    helper="static inline",
    restrict="restrict",
    shared="__local",
    aligned="__attribute__((aligned({})))",
    indices={"blockIdx": "get_group_id({number})", "threadIdx": "get_local_id({number})"},
    barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
    claim="atomic_cmpxchg((volatile __global int*)status, 0, number) == 0",
    preambles={
        "always": "#pragma OPENCL FP_CONTRACT OFF",
        "float64": "#pragma OPENCL EXTENSION cl_khr_fp64 : enable",
    },
    to_float={"float16": "tir_from_float16", "bfloat16": "tir_from_bfloat16"},
    from_float={"float16": "tir_float16", "bfloat16": "tir_bfloat16"},
    from_double={"float16": "tir_float16_of_double", "bfloat16": "tir_bfloat16_of_double"},
    to_bits={
        **{"float16": "(ushort)({})", "bfloat16": "(ushort)({})"},
        **{"float32": "as_uint({})", "float64": "as_ulong({})"},
    },
    from_bits={
        **{"float16": "(ushort)({})", "bfloat16": "(ushort)({})"},
        **{"float32": "as_float((uint)({}))", "float64": "as_double((ulong)({}))"},
    },
    popcount={32: "popcount", 64: "popcount"},
    clz={32: "clz", 64: "clz"},
)

DIALECTS = {"cuda": CUDA, "opencl": OPENCL}
