"""A `DeviceProgram` written out in full, for testing the run time apart from the compiler.

In the host's part, a nest of `T.launch_thread` around `T.call_extern("int32", kernel, dynamic
shared bytes, *arguments)` is a launch. The kernels are one text, with macros for each dialect.
"""

from functools import cache

import tensorir
from tensorir import ir
from tensorir.artifact.device_program import BoundsCheck, Check, DeviceProgram, HostFunction, Launch
from tensorir.ir.traverse import substmts
from tensorir.runtime.gpu_kernel import GpuKernel
from tensorir.simulate import open_emulator
from tensorir.target import Target

SCALAR_TYPES = (
    *("bool", "int64", "int8", "float16", "uint8", "int32", "bfloat16"),
    *("float64", "int16", "uint32", "uint64", "float32", "uint16"),
)  # in an order that needs padding

_DIALECTS = {
    "cuda": """
#define KERNEL extern "C" __global__ void
#define GLOBAL
#define SHARED __shared__
#define DYNAMIC_PARAMETER
#define DYNAMIC_DECLARATION extern __shared__ float staged[];
#define BARRIER __syncthreads()
#define INDEX(axis, name) ((int)(blockIdx.name * blockDim.name + threadIdx.name))
#define FLOAT_BITS(x) __float_as_uint(x)
#define DOUBLE_BITS(x) __double_as_longlong(x)
""",
    "opencl": """
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define KERNEL __kernel void
#define GLOBAL __global
#define SHARED __local
#define DYNAMIC_PARAMETER , __local float *staged
#define DYNAMIC_DECLARATION
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define INDEX(axis, name) ((int)get_global_id(axis))
#define FLOAT_BITS(x) as_uint(x)
#define DOUBLE_BITS(x) as_long(x)
""",
}

_KERNELS = """
KERNEL scale(GLOBAL float *A, GLOBAL float *B, float alpha, int n, int sa, int sb) {
  int i = INDEX(0, x);
  if (i < n) B[i * sb] = A[i * sa] * alpha;
}

KERNEL gather(GLOBAL float *A, GLOBAL int *At, GLOBAL float *B, int n, GLOBAL long *status) {
  int i = INDEX(0, x), at = At[i];
  if (at < 0) {
    status[0] = 1;
  } else if (at >= n) {
    status[0] = 2, status[1] = at, status[2] = n;
  } else {
    B[i] = A[at];
  }
}

/* B is A in reverse, plus the last element of A. */
KERNEL mirror(GLOBAL float *A, GLOBAL float *B, int n DYNAMIC_PARAMETER) {
  DYNAMIC_DECLARATION
  SHARED float last[32];
  int t = INDEX(0, x);
  for (int i = t; i < n; i += 32) staged[i] = A[i];
  if (n) last[t] = A[n - 1];
  BARRIER;
  for (int i = t; i < n; i += 32) B[i] = staged[n - 1 - i] + last[31 - t];
}

KERNEL number(GLOBAL int *A, int y, int x) {
  int k = INDEX(2, z), j = INDEX(1, y), i = INDEX(0, x);
  A[(k * y + j) * x + i] = 10000 * k + 100 * j + i;
}

KERNEL bits(GLOBAL long *A, unsigned char a, long b, signed char c, unsigned short d,
            unsigned char e, int f, unsigned short g, double h, short i, unsigned j,
            unsigned long k, float l, unsigned short m) {
  A[0] = a, A[1] = b, A[2] = c, A[3] = d, A[4] = e, A[5] = f, A[6] = g, A[7] = DOUBLE_BITS(h);
  A[8] = i, A[9] = j, A[10] = k, A[11] = FLOAT_BITS(l), A[12] = m;
}

KERNEL root(GLOBAL float *A, GLOBAL float *B, GLOBAL float *C) {
  int i = INDEX(0, x);
  C[i] = sqrt(A[i] / B[i]);
}
"""


def _launch(kernel, args, blocks, threads, shared=0):
    """The lines of a launch. Its grid and its block are given from x on."""
    axes = [
        f'T.launch_thread("{kind}.{axis}", {extent})'
        for kind, extents in (("blockIdx", blocks), ("threadIdx", threads))
        for axis, extent in zip("xyz", extents, strict=False)
    ]
    call = f'T.evaluate(T.call_extern("int32", "{kernel}", {shared}, {args}))'
    return f"with {', '.join(axes)}: {call}"


def _scale(args):
    return _launch("scale", args, ["(n + 63) // 64"], [64])


_SCALARS = dict(zip("abcdefghijklm", SCALAR_TYPES, strict=True))
_HOST = f"""
@I.ir_module
class Module:
    @T.prim_func
    def main(a: T.handle, b: T.handle, alpha: T.float32):
        n, sa, sb = T.int32(), T.int32(), T.int32()
        A = T.match_buffer(a, (n,), strides=(sa,))
        B = T.match_buffer(b, (n,), strides=(sb,))
        {_scale("A.data, B.data, alpha, n, sa, sb")}

    @T.prim_func
    def factorial(a: T.handle, b: T.handle, count: T.int32):
        n, sa = T.int32(), T.int32()
        A = T.match_buffer(a, (n,), strides=(sa,))
        B = T.match_buffer(b, (n,))
        assert count >= 0, "the count is negative"
        Product = T.decl_buffer((n,))
        one: T.int32 = 1
        unit: T.float32 = 1.0
        {_scale("A.data, Product.data, unit, n, sa, one")}
        for i in range(count):
            factor: T.float32 = T.Cast("float32", i + 1)
            if i > 0:
                {_scale("Product.data, Product.data, factor, n, one, one")}
        {_scale("Product.data, B.data, unit, n, one, one")}

    @T.prim_func
    def gather(a: T.handle, At: T.Buffer((4,), "int32"), B: T.Buffer((4,))):
        n = T.int32()
        A = T.match_buffer(a, (n,))
        {_launch("gather", "A.data, At.data, B.data, n", [1], [4])}

    @T.prim_func
    def mirror(a: T.handle, b: T.handle):
        n = T.int32()
        A = T.match_buffer(a, (n,))
        B = T.match_buffer(b, (n,))
        {_launch("mirror", "A.data, B.data, n", [1], [32], shared="4 * n")}

    @T.prim_func
    def number(a: T.handle):
        z, y, x = T.int32(), T.int32(), T.int32()
        A = T.match_buffer(a, (z, y, x), "int32")
        {_launch("number", "A.data, y, x", ["x // 4", "y // 3", "z // 2"], [4, 3, 2])}

    @T.prim_func
    def bits(A: T.Buffer((13,), "int64"), {", ".join(f"{x}: T.{t}" for x, t in _SCALARS.items())}):
        {_launch("bits", ", ".join(["A.data", *_SCALARS]), [1], [1])}

    @T.prim_func
    def root(A: T.Buffer((64,)), B: T.Buffer((64,)), C: T.Buffer((64,))):
        {_launch("root", "A.data, B.data, C.data", [1], [64])}
"""

_CHECKS = Check("an index is negative"), BoundsCheck("A is read out of bounds")
_STATIC_SHARED_BYTES = {"mirror": 128}
_ALIGNMENTS = {"mirror": 16}


def _read_launch(loop):
    extents = dict.fromkeys([f"{x}Idx.{y}" for x in ("block", "thread") for y in "xyz"], ir.ONE)
    while isinstance(loop, ir.For):
        extents[loop.thread], (loop,) = loop.extent, loop.body
    name, shared, *args = loop.value.args
    grid, block = tuple(extents.values())[:3], tuple(x.value for x in [*extents.values()][3:])
    static = _STATIC_SHARED_BYTES.get(name.value, 0)
    return Launch(name.value, grid, block, shared, static, tuple(args), name.value == "gather")


@cache
def _functions():
    functions = {}
    for name, func in tensorir.parse(_HOST).functions.items():
        loops = [x for x in substmts(func.body) if getattr(x, "thread", "") == "blockIdx.x"]
        launches = {loop.id: _read_launch(loop) for loop in loops}
        output = frozenset({func.params.index(func.buffers[-1])})
        alignments = {buffer.data: _ALIGNMENTS.get(name, 1) for buffer in func.buffers}
        functions[name] = HostFunction(func, launches, output, alignments)
    return functions


def gpu_kernel(target, edit=lambda source: source):
    """The output of each function is its last array, and only "main" can work in place."""
    target = Target(target)
    source = edit(_DIALECTS[target.kind] + _KERNELS)
    program = DeviceProgram(target, source, _functions(), "main", _CHECKS)
    return GpuKernel(program, lambda function, read, written: function == "main", open_emulator)
