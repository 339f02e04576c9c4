"""Finds the randomness that a recording would freeze, and chooses which epoch it freezes.

A recording is one pass. Stages that give the sender other values on each pass would give the receiver the same ones for
ever, so the writer refuses that unless the caller allows it.
"""

from collections.abc import Callable, Collection

import tensorflow as tf

from dataset_serialization._graph.analysis import file_names, randomness
from dataset_serialization._graph.ir import graph_defs, handles, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, copies_of, topological_order
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.recording import caches, frozen_randomness
from dataset_serialization._tensorflow import variants

# Families and not a list, so that a random op of a later TensorFlow is found too.
_KEYED_FAMILIES = ("Stateless", "Stateful", "Rng", "RandomIndexShuffle")


def first_random_stage(stage: Node, library: Library) -> Node | None:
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
    """Whether the stage, or an op in its functions, gives other values on each pass."""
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
    return op.startswith(_KEYED_FAMILIES) and not is_control_flow


def rewound(stage: Node, library: Library, fixed: Collection[Node] = ()) -> Node:
    """Returns `stage`, or a copy of it in which each seeded reshuffle is built anew.

    A recording of the copy gets the first epoch, and leaves the sender's dataset at the epoch it is at. `fixed` are the
    caches that this write fills for the sender, so that both sides get the same values from them.
    """
    if not any(map(randomness.has_epochs, topological_order([stage]))):
        return stage
    can_fill = frozen_randomness.keeps_values(library)
    nodes = topological_order([stage])
    kept = {node for node in nodes if can_fill(node) and (node in fixed or not _is_as_good_as_new(node, library))}
    # A branch that shares a reshuffle with such a cache takes turns with it at the sender's epochs.
    senders = set(topological_order(kept))
    stale: dict[Node, None] = {}
    for node in nodes:
        if node not in senders and (randomness.has_epochs(node) or not stale.keys().isdisjoint(node.inputs)):
            stale[node] = None
    copies = copies_of(stale, {node: node for node in nodes if node not in stale})
    for node in stale:
        copies[node].built = None
    handles.renew_own_state([copies[node] for node in stale])
    return copies[stage]


def _is_as_good_as_new(cache: Node, library: Library) -> bool:
    """Whether a cache is empty, and its input has no randomness but that of seeds. A new one then fills alike."""
    before = topological_order([cache])
    if not file_names.is_memory_cache(cache) or not any(map(randomness.has_epochs, before)):
        return False
    if randomness.unseeded_ops(before, library) or library.op_names(before) & (ops.PYTHON | ops.MUTATIONS):
        return False
    return caches.is_filled(cache, library) is False
