"""Export a model: its library, its header and its weights."""

from __future__ import annotations

import tempfile
from pathlib import Path

from tensorir.artifact.files import destination, save
from tensorir.codegen.export import library
from tensorir.codegen.llvm import CpuProgram
from tensorir.graph.backend import host
from tensorir.graph.runtime import weights_file
from tensorir.graph.runtime.interface import ModelInterface
from tensorir.ir.arrays import Array


def export_model(
    program: CpuProgram, interface: ModelInterface, weights: Array, path: object, name: str | None
) -> None:
    file = library.checked_file(path)
    prefix, beside = library.checked_name(file, name), file.with_suffix(weights_file.SUFFIX)
    weights_file.require_ours(destination(beside))
    model = {"version": weights_file.VERSION, **interface.to_json()}
    facts = {"entry": host.NAME, "aliases": {}, "in_place": [], "model": model}
    with tempfile.TemporaryDirectory(prefix="tensorir-") as folder:
        made = Path(folder, file.name)
        library.export_library(program, made, prefix, facts, _helpers(prefix, interface))
        code, header = made.read_bytes(), made.with_suffix(".h").read_bytes()
    # A new library would accept the old weights of the same model, so it is written last.
    save(beside, weights.data)
    save(file.with_suffix(".h"), header)
    save(file, code, 0o777 if file.suffix == ".so" else 0o666)


def _helpers(name: str, interface: ModelInterface) -> str:
    """C functions that make the last arguments of the model's function."""
    text = f"""
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Maps the .safetensors file. Returns 0, or -1 if it cannot be read or has the wrong size. */
static inline int {name}_map_weights(const char *path, TensorIRArray *weights) {{
  static const int64_t shape[] = {{{interface.weights_bytes}}};
  int file = open(path, O_RDONLY);
  void *data = MAP_FAILED;
  if (file >= 0 && lseek(file, 0, SEEK_END) == shape[0])
    data = mmap(NULL, (size_t)shape[0], PROT_READ, MAP_SHARED, file, 0);
  if (file >= 0) close(file);
  TensorIRArray array = {{data, TENSORIR_UINT8, 1, shape, NULL}};
  *weights = array;
  return data == MAP_FAILED ? -1 : 0;
}}
"""
    return text + _state_helpers(name, interface) if interface.states else text


def _state_helpers(name: str, interface: ModelInterface) -> str:
    copies = [
        f"memcpy((char *)memory + {x.offset}, (char *)weights->data + {x.initial}, {x.bytes});"
        for x in interface.states
        if x.initial is not None
    ]
    initialize = "\n  ".join(copies or ["(void)weights;"])
    return f"""
static const int64_t {name}_state_bytes = {interface.state_bytes};

/* Gives `memory`, which has {name}_state_bytes and is aligned as malloc aligns, its first value. */
static inline void {name}_reset_state(
    void *memory, const TensorIRArray *weights, TensorIRArray *state) {{
  TensorIRArray array = {{memory, TENSORIR_UINT8, 1, &{name}_state_bytes, NULL}};
  *state = array;
  memset(memory, 0, {interface.state_bytes});
  {initialize}
}}
"""
