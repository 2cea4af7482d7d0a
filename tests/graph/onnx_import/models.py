"""Make small ONNX models, and compare their graphs with onnxruntime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorir import graph
from tensorir.errors import ArgumentError
from tensorir.graph.ir import evaluation, sizes

IR_VERSION = 10


def floats(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape) + len(shape)).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype="int64"):
    return np.random.default_rng(sum(shape)).integers(low, high, shape).astype(dtype)


def parsed(text, opset=18, **weights):
    """A model from the text of a graph, which may be followed by functions."""
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: {IR_VERSION}, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def one_node(operator, *operands, opset=21, outputs=1, symbolic=(), **attributes):
    """A model and its inputs. An array is an input, a list or a TensorProto is a constant, and None
    is omitted. `symbolic` has the axes of the first input whose sizes are not fixed."""
    domain, _, op_type = operator.rpartition("::")
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    declared, constants, inputs = [], [], {}
    for name, x in zip(names, operands, strict=True):
        if isinstance(x, np.ndarray):
            shape = [f"n{n}" if n in symbolic and not inputs else k for n, k in enumerate(x.shape)]
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            declared.append(helper.make_tensor_value_info(name, code, shape))
            inputs[name] = x
        elif x is not None:
            constants.append(x if isinstance(x, onnx.TensorProto) else constant(x))
            constants[-1].name = name
    results = [f"y{n}" for n in range(outputs)]
    attributes = {name.removesuffix("_"): x for name, x in attributes.items()}
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    results = [*map(helper.make_empty_tensor_value_info, results)]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    body = helper.make_graph([node], "g", declared, results, constants)
    return helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION), inputs


def constant(x):
    array = np.asarray(x)
    is_python_float = array.dtype == "float64" and not isinstance(x, np.ndarray)
    return numpy_helper.from_array(array.astype("float32") if is_python_float else array)


def evaluator(g):
    """Like a built model, but it runs with numpy."""

    def run(*arrays):
        given, symbols = dict(zip(g.inputs, arrays, strict=True)), {}
        for value, array in given.items():
            for size, actual in zip(value.shape, array.shape, strict=True):
                is_fixed = isinstance(size, int)
                if (
                    size if is_fixed else symbols.setdefault(sizes.as_symbol(size), actual)
                ) != actual:
                    raise ArgumentError(f"{size} is not {actual}")
        for condition in g.conditions:
            low, high = (sizes.evaluate(size, symbols) for size in condition[:2])
            if low > high or (condition.is_equality and low != high):
                raise ArgumentError(str(condition))
        return evaluation.evaluate(g.results, given, symbols)

    return run


def reference(model, inputs):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, inputs)


def check(model, *calls, compiler=evaluator, tolerance=2e-5):
    """Compare one graph with onnxruntime on each dict of inputs, and return the graph."""
    g = graph.from_onnx(model)
    run = compiler(g)
    for inputs in calls:
        for got, wanted in zip(run(*inputs.values()), reference(model, inputs), strict=True):
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, strict=True)
    return g
