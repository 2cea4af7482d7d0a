"""The passes over a graph, in order. Each keeps the results, up to rounding.

Dead code needs no pass, since a graph is only what its results depend on. Every pass also merges
equal values. Large constants stay expressions until the weights are written.
"""

from __future__ import annotations

from functools import partial

from tensorir.auto.cost.machine import Machine
from tensorir.graph.ir.values import Graph
from tensorir.graph.passes import attention, packing, products, simplify, winograd
from tensorir.graph.passes.rewriting import rewritten


def optimize(graph: Graph, machine: Machine) -> Graph:
    graph = rewritten(graph, simplify.identities, simplify.hoist_broadcast, simplify.fold_small)
    graph = rewritten(graph, attention.find_softmax, attention.hoist_scale, simplify.sink_reshape)
    graph = rewritten(
        graph, attention.find_attention, products.fold_padding, products.fold_into_filters
    )
    graph = products.merge_siblings(graph)
    if not machine.target.gpu:
        graph = rewritten(graph, partial(winograd.where_faster, machine))
    return rewritten(graph, products.store_irregular_image, packing.Packing(graph, machine))
