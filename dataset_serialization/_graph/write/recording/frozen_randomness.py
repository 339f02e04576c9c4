"""Finds the randomness that a recording would freeze: stages that give the sender other values on each pass."""

from collections.abc import Callable

import tensorflow as tf

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import graph_defs, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, topological_order
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._tensorflow import variants


def find(stage: Node, library: Library) -> Node | None:
    """Returns the first random stage up to `stage`. What lies before a cache or a snapshot is frozen already."""
    is_kept = keeps_values(library)
    nodes = [node for node in topological_order([stage], is_kept) if node.op != "Const" and not is_kept(node)]
    # Keras's layers and `tf.random.Generator` give a stateless op the next value of a variable.
    has_counter = not ops.MUTATIONS.isdisjoint(library.op_names(nodes))
    for node in nodes:
        if _draws_on_each_pass(node, library) or (has_counter and any(map(_takes_a_key, library.op_names([node])))):
            return node
    return None


def keeps_values(library: Library) -> Callable[[Node], bool]:
    """Returns a test for a cache or a snapshot that can fill. One over an endless input never does."""

    def can_fill(node: Node) -> bool:
        if node.op not in stage_table.STORING:
            return False
        return variants.cardinality(evaluation.variant_of(node, library)) != tf.data.INFINITE_CARDINALITY

    return can_fill


def _draws_on_each_pass(stage: Node, library: Library) -> bool:
    if randomness.draws_anew(stage) and stage.scalar("buffer_size") != 1:
        return True
    for name in library.reachable([stage]):
        for node in graph_defs.parse_function(library[name], library).nodes:
            if node.op in randomness.SEEDED_STAGES:
                # Each call builds the stage anew, so one with a seed always gives its first epoch.
                if randomness.is_unseeded(node):
                    return True
            elif randomness.is_random(node.op) or randomness.samples_tokens(node):
                return True
    return False


def _takes_a_key(op: str) -> bool:
    """Whether this is a random op whose values follow from its inputs alone, or from a generator's variable."""
    is_control_flow = op in ops.CALLS | ops.BRANCHES or op == "StatelessWhile"
    return op.startswith(("Stateless", "Stateful", "Rng", "RandomIndexShuffle")) and not is_control_flow
