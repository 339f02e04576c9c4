"""Makes a recording read the first epoch of each seeded reshuffle, and leave the sender's at the epoch it is at."""

from collections.abc import Collection

from dataset_serialization._graph.analysis import file_names, randomness
from dataset_serialization._graph.ir import handles, ops
from dataset_serialization._graph.ir.pipeline import Library, Node, copies_of, topological_order
from dataset_serialization._graph.write.recording import cache_contents, frozen_randomness


def rewound(stage: Node, library: Library, fixed: Collection[Node] = ()) -> Node:
    """Returns `stage`, or a copy of it in which each seeded reshuffle is built anew.

    `fixed` are the caches that this write fills for the sender, so that both sides get the same values from them.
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
    return cache_contents.is_filled(cache, library) is False
