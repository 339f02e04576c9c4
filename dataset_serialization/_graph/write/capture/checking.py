"""Decides which stages cannot be trusted to be what their Python objects say.

TensorFlow's own graph is the truth, but writing it copies the data. So a stage is compared with that graph if its
data is small or an argument could have changed. Any other is trusted only if its class passed a probe.
"""

from collections.abc import Callable, Mapping

import tensorflow as tf

from dataset_serialization._errors import SerializationError, warn
from dataset_serialization._graph.analysis import effects, randomness
from dataset_serialization._graph.ir import graph_defs, handles, layouts, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, topological_order
from dataset_serialization._graph.write import graph_size
from dataset_serialization._graph.write.capture import comparing, whole_graph
from dataset_serialization._tensorflow import stages, tensors, variants

_SMALL_BYTES = 2**18
_COPIED_BYTES = 2**28


def doubtful(pipeline: Pipeline, calls: Mapping[Node, stages.Call], passes_probe: Callable[[Node], bool]) -> list[Node]:
    """Returns the stages that have to be captured from TensorFlow's graph. `calls` has those that were not."""
    nodes = pipeline.nodes()
    sizes = graph_size.by_node(nodes)
    found: list[Node] = []
    compared: set[Node] = set()
    for node in reversed(nodes):
        if node not in calls:
            continue
        if calls[node].could_have_changed and not _is_unchanged(node, pipeline):
            return [node]
        is_due = node not in compared and sizes[node] < _SMALL_BYTES
        if is_due and (differing := comparing.differing(node, calls)) is not None:
            found += differing
            compared.add(node)
        if node in compared:
            compared.update(node.inputs)
        elif not passes_probe(node):
            return [node]
    _recall_racing(nodes, calls, compared)
    return found or _with_hidden_twins(nodes)


def _fits_protobuf(stage: Node) -> bool:
    return graph_size.of_known_data(stage) < graph_defs.MAX_MESSAGE_BYTES


def _is_unchanged(stage: Node, pipeline: Pipeline) -> bool:
    verdict = comparing.is_as_built(stage, pipeline.library) if _fits_protobuf(stage) else None
    if verdict is not None:
        return verdict
    if _shows_a_change(stage, pipeline.library):
        raise SerializationError(
            f"An argument of the stage {pipeline.stage_name(stage)}, such as its dict of datasets, was changed after "
            "the stage was built, and TensorFlow cannot write what it built. Build the stage from a copy of the "
            "argument, or from a tuple."
        )
    return True


def _shows_a_change(stage: Node, library: Library) -> bool:
    """Checks what can be checked without TensorFlow's graph."""
    if not all(
        stages.was_made_before(source.built, stage.built) for source in stage.inputs if source.built is not None
    ):
        return True
    try:
        both = stage.built, comparing.built_again(stage, library)
    except (tf.errors.OpError, ValueError):
        return True
    if len(set(map(variants.cardinality, both))) > 1:
        return True
    flat, nodes = layouts.flat_specs(stage), topological_order([stage])
    if any(spec.dtype == tf.variant for spec in flat) or not effects.only_computes(nodes, library):
        return False
    try:
        first = [next(variants.elements(variants.without_lookahead(variant), flat), []) for variant in both]
    except tf.errors.OpError:
        return False
    return any(tensors.to_proto(one) != tensors.to_proto(other) for one, other in zip(*first, strict=False))


def _recall_racing(nodes: list[Node], calls: Mapping[Node, stages.Call], compared: set[Node]) -> None:
    """Reads `deterministic` of each parallel interleave from TensorFlow's graph, as its object does not keep that.

    Before a cache, which holds the one order that a race gave, the answer decides the elements. Elsewhere it decides
    only the speed, which is not worth several copies of a very large input.
    """
    before_cache = set(topological_order(node for node in nodes if node.op in stage_table.STORING))
    for node in nodes:
        if node not in calls or node in compared or "deterministic" not in calls[node].forgotten:
            continue
        if graph_size.of_known_data(node) >= (graph_defs.MAX_MESSAGE_BYTES if node in before_cache else _COPIED_BYTES):
            warn(
                "A parallel interleave follows so much data that the writer does not look up whether it has "
                "deterministic=False. In the copy it is deterministic."
            )
        elif graph := whole_graph.message_of(node.built):
            written = whole_graph.last_node({definition.name: definition for definition in graph.node})
            node.definition.attr["deterministic"].CopyFrom(ops.attr(written, "deterministic"))


def _with_hidden_twins(nodes: list[Node]) -> list[Node]:
    """Returns the stages with a seeded reshuffle that may also be behind `from_variant` or the like.

    Two branches over one reshuffle take turns at its epochs, and only TensorFlow's graph shows that it is one.
    """
    reshuffles = [node for node in nodes if randomness.has_epochs(node)]
    written = {node for node in reshuffles if (state := handles.own_state_input(node)) and state.op == "Const"}
    seeds = set(map(randomness.seeds, written))
    twins = {node for node in reshuffles if node not in written and randomness.seeds(node) in seeds}
    found = []
    for node in nodes if twins else ():
        if node.built is None:  # It is inside a restored dataset.
            twins.update([node] if twins.intersection(node.inputs) else [])
        elif (node in twins or any(s in twins and s.built is None for s in node.inputs)) and _fits_protobuf(node):
            found.append(node)
    return found
