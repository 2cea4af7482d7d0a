"""What the translations of a loop program to C and to Numba have in common."""

from tensorir import arith, ir
from tensorir.ir.traverse import substmts, variables


def is_scalar(buffer):
    """Whether the parser made this buffer for a variable that is updated."""
    return buffer.scope == "local" and buffer.shape == (ir.ONE,)


def symbolic_sizes(func):
    sizes = variables(*(size for buffer in func.buffers for size in buffer.shape))
    return [size for size in sizes if size not in func.params]


def temporaries(func):
    """The arrays that a function allocates. The peers get them as arguments, ready to use."""
    found = []
    for stmt in substmts(func.body):
        if isinstance(stmt, ir.Block):
            found += stmt.alloc_buffers
        elif isinstance(stmt, ir.Allocate) and not is_scalar(stmt.buffer):
            found.append(stmt.buffer)
    return found


def parameters(func):
    """The parameters of a translation. Sizes come first, since C's array types mention them."""
    return [*symbolic_sizes(func), *func.params, *temporaries(func)]


class Translator:
    """A subclass gives the spelling of each construct."""

    END = ""  # of a simple statement

    def __init__(self, func):
        self.func, self.lines, self.depth, self.names = func, [], 1, {}

    def name(self, node):
        """A name that no other variable or buffer has."""
        if node not in self.names:
            name = node.name
            while name in self.names.values():
                name += "_"
            self.names[node] = name
        return self.names[node]

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def indented(self, body):
        self.depth += 1
        self.body(body)
        self.depth -= 1

    def body(self, body):
        for stmt in body:
            self.statement(stmt)

    def statement(self, stmt):
        match stmt:
            case ir.Block(iter_vars=()):
                self.body(stmt.body)
            case ir.Allocate():
                if is_scalar(stmt.buffer):
                    self.declare(stmt.buffer)
            case ir.Bind():
                self.bind(stmt.var, self.expr(stmt.value))
            case ir.Store():
                self.line(f"{self.element(stmt)} = {self.expr(stmt.value)}{self.END}")
            case ir.For():
                self.loop(stmt, self.expr(stmt.min), self.expr(stmt.min + stmt.extent))
            case ir.While():
                self.nested("while", self.expr(stmt.condition), stmt.body)
            case ir.If():
                self.nested("if", self.expr(stmt.condition), stmt.then_case)
                if stmt.else_case:
                    self.nested("else", "", stmt.else_case)
            case ir.Jump(kind="break" | "continue"):
                self.line(stmt.kind + self.END)
            case _:
                raise NotImplementedError(f"cannot translate {stmt}")

    def element(self, access):
        name = self.name(access.buffer)
        if is_scalar(access.buffer):
            return name
        return name + self.subscript([self.expr(index) for index in access.indices])

    def expr(self, expr):
        """Index arithmetic is simplified first, which undoes the normal form of loop bounds."""
        return self._spell(arith.simplify(expr))

    def _spell(self, expr):
        operand = self._spell if expr.is_index else self.expr
        match expr:
            case ir.Var():
                return self.name(expr)
            case ir.IntImm():
                return str(expr.value)
            case ir.FloatImm():
                return self.constant(float(expr.value), expr.dtype)
            case ir.Load():
                return self.element(expr)
            case ir.Cast():
                return self.cast(operand(expr.value), expr.dtype)
            case ir.Binary(op="min" | "max"):
                return f"{expr.op}({operand(expr.a)}, {operand(expr.b)})"
            case ir.Binary():
                return f"({operand(expr.a)} {self.operator(expr.op)} {operand(expr.b)})"
            case ir.Not():
                return f"({self.operator('not')} {operand(expr.value)})"
            case ir.Select():
                return self.select(*map(operand, expr.children))
            case ir.Call():
                return f"{self.function(expr)}({', '.join(map(operand, expr.args))})"
        raise NotImplementedError(f"cannot translate {expr}")
