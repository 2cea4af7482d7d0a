"""Variables that are first set in the branches of an `if`, and used after it.

Such a variable becomes a mutable scalar that is declared before the `if`. That happens only when a
later statement needs it, and takes another pass over the function, so any other stays a let.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial

from tensorir.errors import ScriptError
from tensorir.ir import Body, If, Jump, Stmt
from tensorir.script import budget, values
from tensorir.script import syntax as s
from tensorir.script.assignments import Assignments
from tensorir.script.frames import Cell, Place
from tensorir.script.scalars import Variable
from tensorir.script.scope import Branched, Scope


class Branches(Assignments):
    def declare_joined(self, node: s.If) -> dict[str, Variable]:
        """Declare the variables that earlier passes found to be used after this `if`."""
        joined = self.scalars.joined((self.callers, node))
        for name, variable in joined.items():
            if self.scope.own(name) is None:  # An enclosing `if` may have declared it.
                self.scope.bind(name, self._cell_for(variable), variable)
                self.unset.add(variable)
        return joined

    def _cell_for(self, variable: Variable) -> Cell:
        assert variable.dtype is not None
        cell = self.cell(variable.name, variable.dtype)
        cell.inferred, self.infers_types = variable, True
        return cell

    def note_branches(
        self, node: s.If, joined: dict[str, Variable], branches: Sequence[tuple[Body, Scope]]
    ) -> None:
        """Record the variables that the branches define, for a later use of them."""
        self.unset.difference_update(joined.values())
        defined = [_variables_of(scope) for body, scope in branches if not _always_leaves(body)]
        budget.spend(sum(map(len, defined)))
        for name in dict.fromkeys(name for names in defined for name in names):
            earlier = self.scope.after_branches(name)
            if self.scope.own(name) is None and not (earlier and earlier.values):
                each = [names.get(name, ()) for names in defined]
                given = tuple(value for own in each for value in own) if all(each) else ()
                use = partial(self._use, (self.scope.source, node), joined, name, given)
                self.scope.branched[name] = Branched(given, use)

    def _use(
        self,
        place: Place,
        joined: dict[str, Variable],
        name: str,
        given: Sequence[object],
        outer: object,
    ) -> object:
        """The value of a name after the `if` at `place`. `outer` is its value in Python's scope,
        which takes precedence, as it does over any let, unless it is an array."""
        source, node = place
        is_array = bool(getattr(outer, "ndim", 0))
        if outer is not None and not (given and is_array):
            if given:
                message = (
                    f"the branches of this if define a new {name}, and the code after it reads the "
                    f"{name} of the enclosing Python scope. Rename one of them."
                )
                where = source.error(node, "")
                warnings.warn_explicit(message, UserWarning, where.filename, where.line)
            return outer
        if not given:
            line = source.error(node, "").line
            raise ScriptError(
                f'"{name}" is not defined: only some branches of the "if" on line {line} set it',
                hint='Set it in every branch, including an "else", or before the "if".',
            )
        if name not in joined:
            variable = Variable(name, len(self.open_loops), starts_constant=False)
            for value in given:
                self.scalars.assign(variable, values.operand(value))
            self.scalars.make_mutable(variable)
            joined[name] = variable
        return self._cell_for(joined[name])  # It only stands in until the next pass.


def _variables_of(scope: Scope) -> dict[str, tuple[object, ...]]:
    """The variables that a branch may define, as in `Branched.values`."""
    nested = {name: branched.values for name, branched in scope.branched.items()}
    return nested | {name: (scope.names[name],) for name, own in scope.variables.items() if own}


def _always_leaves(body: Sequence[Stmt]) -> bool:
    last = body[-1] if body else None
    return all(map(_always_leaves, last.bodies)) if isinstance(last, If) else isinstance(last, Jump)
