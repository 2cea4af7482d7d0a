"""A loop program as C, with restrict parameters of variable-length array types."""

from tensorir import ir

from .translate import Translator, parameters

_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long"}
# C's division agrees with floor division on the non-negative indices of these programs. Every
# result is checked, so a program for which it does not shows as wrong.
_OPERATORS = {"//": "/", "truncmod": "%", "and": "&&", "or": "||", "not": "!"}
_PRELUDE = """\
#include <math.h>
#include <stdlib.h>

#define min(a, b) ({ __auto_type _a = (a); __auto_type _b = (b); _a < _b ? _a : _b; })
#define max(a, b) ({ __auto_type _a = (a); __auto_type _b = (b); _a > _b ? _a : _b; })
"""


def to_c(func):
    """The source of a function `kernel`. A parallel loop becomes an OpenMP one."""
    writer = _C(func)
    signature = ",\n    ".join(map(writer.parameter, parameters(func)))
    writer.body(func.body)
    return "\n".join([_PRELUDE, f"void kernel(\n    {signature})", "{", *writer.lines, "}", ""])


class _C(Translator):
    END = ";"

    def typed(self, node):
        return f"{_TYPES[str(node.dtype)]} {self.name(node)}"

    def parameter(self, param):
        if isinstance(param, ir.Var):
            return self.typed(param)
        first, *others = map(self.expr, param.shape)
        return self.typed(param) + self.subscript([f"restrict {first}", *others])

    def declare(self, buffer):
        self.line(f"{self.typed(buffer)};")

    def bind(self, var, value):
        self.line(f"{self.typed(var)} = {value};")

    def loop(self, loop, start, stop):
        if loop.kind == "parallel":
            self.line("#pragma omp parallel for")
        name = self.name(loop.loop_var)
        header = f"{self.typed(loop.loop_var)} = {start}; {name} < {stop}; {name}++"
        self.nested("for", header, loop.body)

    def nested(self, keyword, header, body):
        self.line(f"{keyword} ({header}) {{" if header else f"{keyword} {{")
        self.indented(body)
        self.line("}")

    def subscript(self, indices):
        return "".join(f"[{index}]" for index in indices)

    def constant(self, value, dtype):
        return repr(value) + "f" * (dtype.bits == 32)

    def cast(self, value, dtype):
        return f"({_TYPES[str(dtype)]}){value}"

    def operator(self, op):
        return _OPERATORS.get(op, op)

    def select(self, condition, yes, no):
        return f"({condition} ? {yes} : {no})"

    def function(self, call):
        return call.op + "f" * (call.dtype is ir.FLOAT32)
