"""Operators against onnxruntime, in uses that the standard's own cases leave out."""

import itertools

import numpy as np
import pytest
from support.tools import needs_packages

pytestmark = needs_packages("onnx", "onnxruntime")
pytest.importorskip("onnx")

import ml_dtypes  # noqa: E402
from graph.onnx_import.models import check, constant, floats, integers, one_node  # noqa: E402

from tensorir import graph  # noqa: E402
from tensorir.graph.ir.operators import Constant, View  # noqa: E402

MS = "com.microsoft::"
IMAGE, TOKENS = floats(2, 4, 7, 6), floats(2, 5, 16)
END = 2**63 - 1


def case(operator, *operands, **options):
    return pytest.param(operator, operands, options, id=operator.removeprefix(MS))


def u8(*shape):
    return integers(0, 256, *shape, dtype="uint8")


def i8(*shape):  # Without VNNI, onnxruntime's products of larger ones saturate.
    return integers(-60, 60, *shape, dtype="int8")


def scales(*shape):
    return np.asarray(abs(floats(*shape)) / 50 + 0.01, "float32")


def int4(*shape, signed=True):
    return constant(integers(-8 * signed, 16 - 8 * signed, *shape, dtype=ml_dtypes.int4 if signed else ml_dtypes.uint4))  # fmt: skip


def lengths(*numbers):
    return np.array(numbers, "int32")


def recurrent(gates, directions=2):
    rows = gates * 3
    return floats(4, 2, 5), floats(directions, rows, 5), floats(directions, rows, 3), floats(directions, 2 * rows)  # fmt: skip


# fmt: off
CASES = [
    case("Softmax", IMAGE, opset=11, symbolic=[0, 2]),
    case("LogSoftmax", IMAGE, opset=11, axis=2),
    case("Hardmax", IMAGE, opset=11, axis=1),
    case("Clip", IMAGE, opset=10, min=-0.5),
    case("Slice", IMAGE, opset=9, starts=[1, -3], ends=[9, -1], axes=[1, 3]),
    case("Pad", IMAGE, opset=10, pads=[0, 0, 1, 2, 0, 0, -1, 1], value=1.5),
    case("Split", IMAGE, opset=11, axis=2, split=[3, 4], outputs=2),
    case("Squeeze", floats(1, 3, 1), opset=11, axes=[-1]),
    case("ReduceSum", IMAGE, opset=11, axes=[-1, 1], keepdims=0, symbolic=[1]),
    case("TopK", IMAGE, opset=9, k=2, outputs=2),
    case("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
    case("Resize", IMAGE, [1.0, 1.0, 0.6, 1.7], opset=10),
    case("Pow", IMAGE, integers(-3, 4, 6)),
    case("Pow", integers(0, 9, 5), [0.5]),
    case("Pow", floats(6, dtype="float16"), [2.0], tolerance=1e-3),
    case("Div", integers(-9, 9, 20), [-4]),
    case("Mod", integers(-9, 9, 20), [-4]),
    case("Sign", u8(9)),
    case("Softplus", floats(9) * 100),
    case("Gemm", integers(-9, 9, 3, 4, dtype="float64"), floats(5, 3, dtype="float64"), transA=1, transB=1, alpha=0.5),
    case("MatMul", floats(2, 0), floats(0, 3)),
    case("Concat", floats(2, 0), floats(2, 3), axis=1, symbolic=[1]),
    case("ReduceMax", floats(2, 0), [1]),
    case("ReduceMean", integers(-9, 9, 4, 5, dtype="int32"), [1]),
    case("Reshape", floats(0, 4), [4, 0, 2], allowzero=1),
    case("Reshape", IMAGE, [0, -1, 3], symbolic=[0, 2]),
    case("Tile", IMAGE, [2, 1, 3, 0], symbolic=[0]),
    case("Tile", IMAGE, [2, 1, 3, 1], symbolic=[0, 1]),
    case("Split", IMAGE, axis=2, num_outputs=3, outputs=3, symbolic=[2]),
    case("Gather", IMAGE, [[-1]], axis=2, symbolic=[2]),
    case("Gather", IMAGE, integers(-7, 7, 2, 3), axis=2, symbolic=[2]),
    case("GatherND", IMAGE, integers(-4, 4, 2, 3, 2), batch_dims=1),
    case("ScatterND", IMAGE, integers(-2, 2, 5, 2), floats(5, 7, 6), reduction="add"),
    case("ScatterElements", IMAGE, integers(-4, 4, 1, 9, 3, 2), floats(1, 9, 3, 2), axis=1, reduction="max"),
    case("CumSum", IMAGE, 2, exclusive=1, reverse=1, symbolic=[2]),
    case("Trilu", IMAGE, -2, upper=0, symbolic=[2, 3]),
    case("DepthToSpace", IMAGE, blocksize=2, mode="CRD", symbolic=[2, 3]),
    case("Det", floats(3, 5, 5)),
    case("Det", np.ones((3, 3), "float32")),
    case("LRN", IMAGE, size=3, alpha=0.5, symbolic=[0]),
    case("GroupNormalization", IMAGE, floats(4), floats(4) + 1, num_groups=2),
    case("InstanceNormalization", IMAGE, floats(4), floats(4) + 1, symbolic=[0, 2, 3]),
    case("BatchNormalization", floats(3, 4), floats(4), floats(4), floats(4), scales(4), opset=11),
    *(case("Pad", IMAGE, [2, -1, -2, 3], None, [2, -1], mode=mode, symbolic=[2]) for mode in ("constant", "edge", "reflect", "wrap")),
    *(case("Conv", IMAGE, floats(6, 2, 3, 2), floats(6), group=2, strides=[2, 3], auto_pad=mode, symbolic=axes)
      for mode in ("SAME_UPPER", "SAME_LOWER", "VALID") for axes in ([], [0, 2, 3])),
    case("Conv", floats(1, 2, 9), floats(3, 2, 3), dilations=[2], pads=[3, 0]),
    *(case("ConvTranspose", IMAGE, floats(4, 3, 3, 2), floats(6), group=2, strides=[2, 2], symbolic=[0], **more)
      for more in ({"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"output_shape": [14, 11]},
                   {"pads": [1, 0, 2, 1], "output_padding": [1, 0], "dilations": [2, 1]})),
    *(case(name, IMAGE, kernel_shape=[3, 2], strides=[3, 2], pads=[1, 1, 2, 1], ceil_mode=1, symbolic=axes, **more)
      for name, more in (("MaxPool", {"outputs": 2}), ("MaxPool", {"outputs": 2, "storage_order": 1}),
                         ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}))
      for axes in ([], [2, 3])),
    case("AveragePool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1, symbolic=[2, 3]),
    case("MaxPool", i8(1, 2, 7), kernel_shape=[3], strides=[2], auto_pad="SAME_LOWER"),
    case("LpPool", IMAGE, kernel_shape=[2, 2], p=3, pads=[1, 0, 0, 1]),
    case("Col2Im", floats(2, 12, 12), [5, 5], [2, 3], strides=[2, 1], pads=[1, 1, 0, 0]),
    *(case("Resize", IMAGE, None, *size, mode=method, coordinate_transformation_mode=mode, symbolic=axes)
      for method, mode, (size, axes) in itertools.product(
          ("nearest", "linear", "cubic"), ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"),
          [([[1.0, 1.0, 2.0, 0.5]], [2, 3]), ([None, [2, 4, 3, 11]], [])])),
    case("Resize", IMAGE, None, [1.0, 1.0, 0.3, 0.6], mode="linear", antialias=1),
    case("Resize", IMAGE, None, None, [5, 9], axes=[3, 2], keep_aspect_ratio_policy="not_smaller"),
    *(case("GridSample", IMAGE, floats(2, 3, 5, 2), mode=method, padding_mode=padding, align_corners=corners)
      for method, padding, corners in [*itertools.product(("nearest", "linear"), ("zeros", "border", "reflection"), (0, 1)), ("cubic", "reflection", 0)]),
    case("RoiAlign", IMAGE, np.array([[0, 1, 5, 6], [-4, 2, 9, 2.5]], "float32"), np.array([1, 0]), sampling_ratio=2, output_height=2, output_width=3),
    case("RNN", *recurrent(1), lengths(4, 2), floats(2, 2, 3), direction="bidirectional", hidden_size=3, outputs=2,
         activations=["LeakyRelu", "HardSigmoid"], activation_alpha=[0.1, 0.3], activation_beta=[0.4]),
    *(case("GRU", *recurrent(3), lengths(1, 3), direction="bidirectional", hidden_size=3, linear_before_reset=n, outputs=2) for n in (0, 1)),
    case("LSTM", *recurrent(4), lengths(4, 2), floats(2, 2, 3), floats(2, 2, 3), floats(2, 9), direction="bidirectional", hidden_size=3, outputs=3),
    case("LSTM", *recurrent(4, 1), direction="reverse", hidden_size=3, clip=0.7, input_forget=1, outputs=3, symbolic=[1]),
    case("DFT", floats(2, 7, 1), 10, 1, onesided=1),
    case("DFT", floats(2, 7, 2), 5, -2),
    case("STFT", floats(2, 30, 1), 4, floats(8), symbolic=[1]),
    case("Attention", floats(1, 4, 3, 8), floats(1, 2, 3, 8), floats(1, 2, 3, 8), None, floats(1, 2, 5, 8), floats(1, 2, 5, 8), is_causal=1, outputs=3, opset=23),
    case("RotaryEmbedding", TOKENS, floats(9, 3), floats(9, 3) + 1, integers(0, 9, 2, 5), num_heads=2, rotary_embedding_dim=6, interleaved=1, opset=23),
    case("QuantizeLinear", IMAGE, scales(2, 4, 3, 6), i8(2, 4, 3, 6), axis=2, block_size=3),
    case("DequantizeLinear", int4(12, 7), scales(7), int4(7)),
    case("DequantizeLinear", int4(9, 16, signed=False), scales(3, 16), axis=0, block_size=4),
    case("DynamicQuantizeLinear", abs(IMAGE), outputs=3, symbolic=[0]),
    case("MatMulInteger", u8(2, 3, 9), i8(9, 4), u8(1), i8(4)),
    case("ConvInteger", u8(1, 4, 5, 5), u8(2, 2, 3, 3), u8(1), u8(1), group=2, pads=[1, 1, 1, 1]),
    case("QLinearConv", u8(1, 2, 5, 5), scales(), u8(), i8(3, 2, 2, 2), scales(3), np.zeros(3, "int8"), scales(1), u8(1), integers(-999, 999, 3, dtype="int32")),
    case("QLinearMatMul", u8(3, 9), scales(), u8(), i8(9, 4), scales(4), i8(4), scales(1), u8(1)),
    case(MS + "DynamicQuantizeMatMul", TOKENS, i8(16, 4), scales(4), i8(4), floats(4)),
    case(MS + "MatMulIntegerToFloat", u8(3, 9), i8(9, 4), scales(1), scales(4), u8(1), i8(4), floats(4)),
    case(MS + "QGemm", u8(3, 9), scales(), u8(), i8(4, 9), scales(4), i8(4), integers(-99, 99, 4, dtype="int32"), scales(1), u8(1), transB=1),
    case(MS + "QLinearAdd", u8(3, 9), scales(), u8(), u8(9), 0.02, u8(), 0.11, u8()),
    case(MS + "QLinearMul", u8(3, 9), scales(), u8(), u8(9), 0.02, u8(), 0.11, u8()),
    case(MS + "QLinearSigmoid", u8(9), scales(), u8(), [0.004], None),
    case(MS + "QLinearLeakyRelu", u8(9), scales(), u8(), scales(1), u8(1), alpha=0.2),
    case(MS + "QLinearGlobalAveragePool", u8(2, 3, 4, 5), scales(), u8(), scales(1), u8(1), channels_last=1),
    case(MS + "QLinearConcat", scales(), u8(), u8(2, 3), scales(1), u8(1), u8(2, 4), [0.03], u8(1), axis=1),
    case(MS + "MatMulNBits", floats(2, 3, 40), u8(5, 3, 8), scales(15), K=40, N=5, bits=4, block_size=16),
    case(MS + "MatMulNBits", floats(3, 48), u8(5, 3, 8), scales(5, 3), u8(5, 2), None, floats(5), K=48, N=5, bits=4, block_size=16),
    case(MS + "MatMulNBits", floats(3, 32), u8(5, 2, 8), scales(10), floats(10) + 8, K=32, N=5, bits=4, block_size=16),
    case(MS + "MatMulNBits", floats(3, 32), u8(5, 2, 16), scales(5, 2), u8(5, 2), K=32, N=5, bits=8, block_size=16),
    case(MS + "GatherBlockQuantized", int4(9, 32), integers(-9, 9, 2, 3), scales(9, 2), int4(9, 2), block_size=16),
    case(MS + "GatherBlockQuantized", u8(9, 16), integers(0, 9, 3), scales(9, 2), block_size=16, bits=4),
    case(MS + "GatherBlockQuantized", int4(9, 32, signed=False), integers(0, 9, 3), scales(9, 2), block_size=16),
    case(MS + "QLinearSoftmax", u8(3, 9), scales(), u8(), 1 / 256, np.zeros((), "uint8"), axis=-1, opset_=13),
    case(MS + "QLinearAveragePool", u8(1, 5, 5, 2), scales(), u8(), 0.021, u8(), kernel_shape=[3, 3], channels_last=1),
    case(MS + "FusedConv", IMAGE, floats(3, 4, 2, 2), floats(3), floats(2, 3, 6, 5), activation="Clip", activation_params=[0.0, 2.0]),
    case(MS + "FusedGemm", floats(3, 4), floats(5, 4), floats(5), transB=1, activation="LeakyRelu", activation_alpha=0.2),
    case("LayerNormalization", TOKENS, floats(16), floats(16) + 1, opset=14),
    case(MS + "Gelu", TOKENS),
    case(MS + "BiasGelu", TOKENS, floats(16)),
    case(MS + "FastGelu", TOKENS, floats(16)),
    case(MS + "QuickGelu", TOKENS),
    case(MS + "FusedMatMul", floats(3, 2, 4), floats(2, 5, 4), transBatchA=1, transB=1, alpha=0.5),
    case("SimplifiedLayerNormalization", TOKENS, floats(16), epsilon=1e-3),
    case(MS + "SkipLayerNormalization", TOKENS, floats(1, 5, 16), floats(16), floats(16) + 1, floats(16) * 2),
    case(MS + "SkipSimplifiedLayerNormalization", TOKENS, TOKENS * TOKENS, floats(16), floats(16) + 1),
    case(MS + "EmbedLayerNormalization", integers(0, 9, 2, 5, dtype="int32"), integers(0, 2, 2, 5, dtype="int32"), floats(9, 4), floats(7, 4),
         floats(2, 4), floats(4), floats(4) + 1, np.tri(2, 5, 2, "int32"), outputs=2),
    case(MS + "RotaryEmbedding", TOKENS, integers(0, 9, 2, 5), floats(9, 4), floats(9, 4) + 1),
    case(MS + "RotaryEmbedding", floats(2, 2, 5, 8), np.array([3]), floats(9, 2), floats(9, 2) + 1, interleaved=1, rotary_embedding_dim=4, num_heads=2),
    case(MS + "Attention", TOKENS, floats(16, 24), floats(24), lengths(5, 3), num_heads=2, tolerance=1e-4),
    case(MS + "Attention", TOKENS, floats(16, 24), floats(24), np.tri(2, 8, 5, "int32"), floats(2, 2, 2, 3, 4), num_heads=2, unidirectional=1, outputs=2, tolerance=1e-4),
    case(MS + "MultiHeadAttention", TOKENS, floats(2, 3, 16), floats(2, 3, 8), floats(40), np.tri(2, 3, 1, "int32"), floats(1, 2, 5, 3), num_heads=2),
    case(MS + "MultiHeadAttention", TOKENS, TOKENS + 1, -TOKENS, None, None, None, floats(2, 2, 3, 8), floats(2, 2, 3, 8), num_heads=2, unidirectional=1, outputs=3),
    case(MS + "GroupQueryAttention", floats(1, 3, 64), floats(1, 3, 32), -floats(1, 3, 32), floats(1, 2, 4, 16), floats(1, 2, 4, 16), lengths(6), lengths(7),
         floats(9, 8), floats(9, 8) + 1, num_heads=4, kv_num_heads=2, do_rotary=1, outputs=3, tolerance=1e-4),
    case(MS + "GroupQueryAttention", floats(2, 1, 64), None, None, *[floats(2, 1, 5, 16) * np.tri(5, 16, dtype="float32")[::-1, 1:2]] * 2, lengths(5, 3), lengths(6),
         num_heads=2, kv_num_heads=1, local_window_size=3, softcap=2.0, outputs=3),
]
# fmt: on


def compare(operator, operands, options, **how):
    options = dict(options)
    tolerance = options.pop("tolerance", 2e-5)
    return check(*one_node(operator, *operands, **options), tolerance=tolerance, **how)


@pytest.mark.parametrize(("operator", "operands", "options"), CASES)
def test_an_operator_agrees_with_onnxruntime(operator, operands, options):
    compare(operator, operands, options)


@pytest.mark.slow
@pytest.mark.parametrize(("operator", "operands", "options"), CASES[::16])
def test_a_compiled_operator_agrees_with_onnxruntime(operator, operands, options):
    compare(operator, operands, options, compiler=graph.build)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_of_a_symbolic_axis(step):
    for start, end in itertools.product([0, 1, -1, 3, -3, END, -END], repeat=2):
        if end == END and step < 0:  # onnxruntime takes this end to be the start of the axis.
            continue
        model, _ = one_node("Slice", floats(1), [start], [end], [0], [step], symbolic=[0])
        check(model, *({"x0": floats(n)} for n in (2, 7)))


@pytest.mark.parametrize(("mode", "rounding"), [("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")])  # fmt: skip
def test_nearest_resizing_by_an_integer_is_a_view(mode, rounding):
    options = {"coordinate_transformation_mode": mode, "nearest_mode": rounding, "symbolic": [2, 3]}
    g = compare("Resize", (IMAGE, None, [1.0, 1.0, 2.0, 3.0]), options)
    assert [type(x.op) for x in g.values()[1:]] == [View]


def test_weights_of_four_bits_stay_packed():
    g = compare("DequantizeLinear", (int4(64, 32), scales()), {})
    stored = [x.op.array for x in g.values() if isinstance(x.op, Constant)]
    assert [(x.dtype, x.size) for x in stored] == [("uint8", 64 * 32 // 2)]
