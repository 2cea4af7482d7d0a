"""One contender on one model, in a process of its own.

It reads commands from stdin, and answers each with a line of JSON. A contender that runs a file
imports neither PyTorch nor transformers, so that its memory is its own.
"""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

THREADS = len(os.sched_getaffinity(0))
Run = Callable[[], Sequence[Any]]
# Given a model's name and its folder, loads the model. Returns a function that compiles it.
Contender = Callable[[str, Path], Callable[[], Run]]

_build_starts: list[float] = []  # With torch.compile, the graph exists only once it is traced.


def _arrays(path: Path) -> list[np.ndarray]:
    return list(np.load(path).values())


def _in_pytorch(convert: Callable[..., Callable[[], Any]]) -> Contender:
    def start(name: str, folder: Path) -> Callable[[], Run]:
        import_module("torch").set_grad_enabled(False)
        module, inputs = import_module("model_benchmark.models").load(name)
        compile_it = convert(module, inputs)

        def compiled() -> Run:
            function = compile_it()
            return lambda: x if isinstance(x := function(*inputs), tuple) else (x,)

        return compiled

    return start


def _inductor(module: Any, inputs: Any) -> Callable[[], Any]:
    return lambda: import_module("torch").compile(module, options={"freezing": True})


def _from_torch(module: Any, inputs: Any) -> Callable[[], Any]:
    graph = import_module("tensorir.graph")
    imported = graph.from_torch(module, inputs)
    return lambda: graph.build(imported, progress=False)


def _torch_compile(module: Any, inputs: Any) -> Callable[[], Any]:
    def compiled() -> Any:
        graph = import_module("tensorir.graph")
        build = graph.build

        def noted(*args: Any, **options: Any) -> Any:
            _build_starts.append(time.perf_counter())
            return build(*args, **options)

        graph.build = noted
        return import_module("torch").compile(module, backend="tensorir")

    return compiled


def _from_onnx(name: str, folder: Path) -> Callable[[], Run]:
    graph, inputs = import_module("tensorir.graph"), _arrays(folder / "inputs.npz")
    imported = graph.from_onnx(folder / "model.onnx")

    def compiled() -> Run:
        model = graph.build(imported, progress=False)
        return lambda: model(*inputs)

    return compiled


def _loaded(name: str, folder: Path) -> Callable[[], Run]:
    model = import_module("tensorir.graph").load(folder / "libmodel.so")
    inputs = _arrays(folder / "inputs.npz")
    return lambda: lambda: model(*inputs)


def _onnxruntime(name: str, folder: Path) -> Callable[[], Run]:
    runtime, inputs = import_module("onnxruntime"), _arrays(folder / "inputs.npz")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = THREADS

    def compiled() -> Run:
        session = runtime.InferenceSession(folder / "model.onnx", options)
        feed = {x.name: array for x, array in zip(session.get_inputs(), inputs, strict=True)}
        return lambda: session.run(None, feed)

    return compiled


def _openvino(name: str, folder: Path) -> Callable[[], Run]:
    for telemetry in "openvino.tools.ovc", "openvino_telemetry":
        sys.modules[telemetry] = None  # type: ignore[assignment]
    core, inputs = import_module("openvino").Core(), _arrays(folder / "inputs.npz")
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}

    def compiled() -> Run:
        request = core.compile_model(folder / "model.onnx", "CPU", options).create_infer_request()
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

    return compiled


CONTENDERS: dict[str, Contender] = {
    "eager": _in_pytorch(lambda module, inputs: lambda: module),
    "inductor": _in_pytorch(_inductor),
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "from_torch": _in_pytorch(_from_torch),
    "from_onnx": _from_onnx,
    "torch.compile": _in_pytorch(_torch_compile),
    "loaded": _loaded,
}


def prepare(name: str, folder: Path) -> None:
    """Write the inputs, eager PyTorch's results, the ONNX file and the exported library."""
    torch, graph = import_module("torch"), import_module("tensorir.graph")
    module, inputs = import_module("model_benchmark.models").load(name)
    with torch.no_grad():
        results = module(*inputs)
    np.savez(folder / "inputs.npz", *inputs)
    np.savez(folder / "results.npz", *(results if isinstance(results, tuple) else [results]))
    torch.onnx.export(module, inputs, folder / "model.onnx", verbose=False)
    graph.build(graph.from_torch(module, inputs)).export_library(folder / "libmodel.so")


def _peak_megabytes() -> float:
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def serve(contender: str, name: str, folder: Path) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    compiled = CONTENDERS[contender](name, folder)
    start = time.perf_counter()
    results = (run := compiled())()
    whole, first = (time.perf_counter() - x for x in (start, [*_build_starts, start][0]))
    pairs = zip(map(np.asarray, results), _arrays(folder / "results.npz"), strict=True)
    error = max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs)
    del results, pairs
    Path("/proc/self/clear_refs").write_text("5")  # The peak now starts from the current size.
    print(json.dumps({"first": first, "whole": whole, "error": error}), file=replies)
    for line in sys.stdin:
        times, end = [], time.perf_counter() + float(line)
        while len(times) < 4 or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        print(json.dumps({"times": times[1:], "memory": _peak_megabytes()}), file=replies)


if __name__ == "__main__":
    if sys.argv[1] == "prepare":
        prepare(sys.argv[2], Path(sys.argv[3]))
    else:
        serve(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
