"""Rewrites share what they do not change, and copies share no definitions."""

import functools
import operator
from dataclasses import replace

import pytest
from support.fuzz import random_program

import tensorir
from tensorir import ir
from tensorir.ir.rewrite import (
    IndexRewriter,
    Rewriter,
    Substitution,
    fresh_copy,
    map_expr,
    map_stmts,
    substitute,
)
from tensorir.ir.traverse import (
    body_exprs,
    defined_buffers,
    defined_variables,
    substmts,
    used_buffers,
    variables,
)

TWO_NESTS = """
@T.prim_func
def main(A: T.Buffer((8,), "int32"), B: T.Buffer((8,), "int32"), n: T.int32):
    for i in range(8):
        A[i] = i
    for i in range(8):
        B[i] = A[i] + n
"""


@functools.cache
def bodies():
    return [tensorir.parse(random_program(seed))["main"].body for seed in range(30)]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda body: Rewriter().body(body),
        lambda body: IndexRewriter().body(body),
        lambda body: Substitution({ir.Var("unused"): ir.ONE}).body(body),
        lambda body: map_stmts(body, lambda stmt: [stmt]),
    ],
    ids=["Rewriter", "IndexRewriter", "Substitution", "map_stmts"],
)
def test_a_rewrite_that_changes_nothing_returns_its_input(rewrite):
    for body in bodies():
        assert rewrite(body) is body


def test_only_the_path_to_a_change_is_rebuilt():
    func = tensorir.parse(TWO_NESTS)["main"]
    first, second = Substitution({func.params[2]: ir.IntImm(5)}).body(func.body)
    assert first is func.body[0]
    assert second.id == func.body[1].id
    assert second.body[0].value.a is func.body[1].body[0].value.a
    assert str(second.body[0].value) == "A[i] + 5"


def test_statements_can_be_dropped_and_repeated():
    func = tensorir.parse(TWO_NESTS)["main"]
    copies = {func.params[0]: 0, func.params[1]: 2}
    body = map_stmts(func.body, lambda stmt: [stmt] * copies.get(getattr(stmt, "buffer", None), 1))
    assert [len(loop.body) for loop in body] == [0, 2]


def test_a_buffer_is_replaced_in_loads_and_stores():
    func = tensorir.parse(TWO_NESTS)["main"]
    a, b, _ = func.params
    other = replace(a, name="Other", data=replace(a.data))
    assert used_buffers(Substitution({}, {a: other}).body(func.body)) == [other, b]


def test_substitution_is_simultaneous_and_folds_constants():
    x, y = ir.Var("x"), ir.Var("y")
    assert str(substitute(x - y, {x: y, y: x})) == "y - x"
    assert substitute(x * 4 + y, {x: ir.IntImm(2), y: ir.ONE}) == 9


def test_a_fresh_copy_is_equal_and_shares_no_definition():
    def definitions(body):
        ids = [stmt.id for stmt in substmts(body) if isinstance(stmt, ir.For | ir.Block)]
        buffers = [buffer for stmt in substmts(body) for buffer in defined_buffers(stmt)]
        return {*ids, *buffers, *defined_variables(body)}

    for body in bodies():
        copy = fresh_copy(body)
        tensorir.assert_structural_equal(copy, body)
        mentioned = {*definitions(copy), *used_buffers(copy), *variables(*body_exprs(copy))}
        assert definitions(body).isdisjoint(mentioned)


def test_long_sums():
    x, y = ir.Var("x"), ir.Var("y")
    total = functools.reduce(operator.add, [x] * 10_000)
    assert map_expr(total, lambda node: node) is total
    assert variables(substitute(total, {x: y})) == [y]
    assert substitute(total, {x: ir.IntImm(3)}) == 30_000


def test_a_shared_subtree_is_rewritten_once():
    x, visited = ir.Var("x"), []
    doubled = functools.reduce(lambda total, _: ir.Binary("+", total, total), range(100), x)
    map_expr(doubled, lambda node: visited.append(node) or node)
    assert len(visited) == 101
