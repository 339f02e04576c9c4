"""Decides which stages cannot be trusted to be what their Python objects say.

TensorFlow's own graph is the truth, but writing it copies the data. So a stage is compared with that graph if its data
is small or an argument could have changed. Any other is trusted only if its class passed a probe, which makes the same
comparison on a small example.
"""

import hashlib
from collections.abc import Callable, Mapping

import tensorflow as tf

from dataset_serialization._errors import SerializationError, warn
from dataset_serialization._graph.analysis import effects, randomness
from dataset_serialization._graph.ir import graph_defs, handles, layouts, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, topological_order
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.capture import whole_graph
from dataset_serialization._tensorflow import protos, stages, tensors, variants

_SMALL_BYTES = 2**18
_COPIED_BYTES = 2**28


def doubtful(pipeline: Pipeline, calls: Mapping[Node, stages.Call], passes_probe: Callable[[Node], bool]) -> list[Node]:
    """Returns the stages that have to be captured from TensorFlow's graph. `calls` has those read from objects."""
    nodes = pipeline.nodes()
    sizes = whole_graph.graph_sizes(nodes)
    found: list[Node] = []
    compared: set[Node] = set()
    for node in reversed(nodes):
        if node not in calls:
            continue
        if calls[node].could_have_changed and not _is_unchanged(node, pipeline):
            return [node]
        is_due = node not in compared and sizes[node] < _SMALL_BYTES
        if is_due and (differing := differing_stages(node, calls)) is not None:
            found += differing
            compared.add(node)
        if node in compared:
            compared.update(node.inputs)
        elif not passes_probe(node):
            return [node]
    _recall_racing(nodes, calls, compared)
    return found or _with_hidden_twins(nodes)


def _fits_protobuf(stage: Node) -> bool:
    return whole_graph.known_graph_size(stage) < graph_defs.MAX_MESSAGE_BYTES


def _is_unchanged(stage: Node, pipeline: Pipeline) -> bool:
    """Whether a stage that keeps a mutable argument, such as a dict, still describes what was built.

    Raises:
        SerializationError: it does not, and TensorFlow cannot write what was built either.
    """
    verdict = _is_as_built(stage, pipeline.library) if _fits_protobuf(stage) else None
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
    """Whether a stage, built again, differs in what shows without a graph: its cardinality or first element."""
    if not all(
        stages.was_made_before(source.built, stage.built) for source in stage.inputs if source.built is not None
    ):
        return True
    try:
        both = stage.built, _built_again(stage, library)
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
        if whole_graph.known_graph_size(node) >= (
            graph_defs.MAX_MESSAGE_BYTES if node in before_cache else _COPIED_BYTES
        ):
            warn(
                "A parallel interleave follows so much data that the writer does not look up whether it has "
                "deterministic=False. In the copy it is deterministic."
            )
        elif graph := whole_graph.message_of(node.built):
            written = whole_graph.last_node(graph)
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


# The declared shapes, which TensorFlow may give more exactly; names; hints about speed and devices; the hash that a
# snapshot computes where it is missing; and the options, which TensorFlow itself was asked for.
_NOT_COMPARED = frozenset(
    {
        *("output_shapes", "metadata", "legacy_autotune", "parallel_copy", "slack_period", "use_default_device"),
        *("hash", "hash_valid", "serialized_options"),
    }
)
_CHOSEN_BY_TENSORFLOW = ("cycle_length", "buffer_output_elements", "prefetch_input_elements")


def differing_stages(root: Node, calls: Mapping[Node, stages.Call]) -> list[Node] | None:
    """Returns the stages up to `root` that differ from TensorFlow's graph, or None if it cannot write one.

    The stages that agree take from that graph the attributes that their Python objects do not keep.
    """
    graph = whole_graph.message_of(root.built)
    if graph is None:
        return None
    theirs = {definition.name: definition for definition in graph.node}
    found, seen, pending = [], {root}, [(root, whole_graph.last_node(graph))]
    while pending:
        node, definition = pending.pop()
        sources = [theirs[name.partition(":")[0]] for name in definition.input]
        if not (_same_op(node, definition, calls[node]) and _same_inputs(node, sources)):
            found.append(node)
            continue
        for source, written in zip(node.inputs, sources, strict=True):
            if source in calls and source not in seen:
                seen.add(source)
                pending.append((source, written))
    return found


def _same_op(node: Node, theirs: protos.NodeDef, call: stages.Call) -> bool:
    """Whether two nodes have the same op and attributes, after `node` has taken those that it forgot."""
    if theirs.op not in (node.op, f"Experimental{node.op}"):
        return False
    for name in call.forgotten:
        node.definition.attr[name].CopyFrom(ops.attr(theirs, name))
    for name in {*node.definition.attr, *theirs.attr} - _NOT_COMPARED:
        one, other = node.attr(name), ops.attr(theirs, name)
        if one != other and not (one.HasField("func") and one.func.name == other.func.name):
            return False
    return True


def _same_inputs(node: Node, theirs: list[protos.NodeDef]) -> bool:
    """Whether two nodes have the same constant inputs. TensorFlow may have replaced an `AUTOTUNE`."""
    if len(node.inputs) != len(theirs):
        return False
    for source, written in zip(node.inputs, theirs, strict=True):
        if source.op != "Const" or _same_constant(source, written):
            continue
        name = next((name for name in _CHOSEN_BY_TENSORFLOW if node.input(name) is source), None)
        if name is None or node.scalar(name) != tf.data.AUTOTUNE:
            return False
        if name == "cycle_length":
            node.set_input(name, Node("Const", definition=written))
    return True


def _same_constant(node: Node, theirs: protos.NodeDef) -> bool:
    if theirs.op != "Const":
        return False
    written = theirs.attr["value"].tensor
    ours = node.attr("value").tensor if node.value is None else tensors.to_proto(node.value)
    # A tensor has more than one encoding.
    return ours == written or tensors.to_proto(node.tensor()) == tensors.to_proto(tensors.from_proto(written))


def _is_as_built(stage: Node, library: Library) -> bool | None:
    """Whether building the stage again gives the very same inputs; None if TensorFlow cannot write them."""
    try:
        rebuilt = _built_again(stage, library)
    except (tf.errors.OpError, ValueError):
        return False
    digest = _digest(stage.built)
    return None if digest is None else digest == _digest(rebuilt)


def _built_again(stage: Node, library: Library) -> tf.Tensor:
    """Returns the variant of a new stage that is built from the node, over the same inputs."""
    twin = stage.copy()
    twin.built = None
    return evaluation.variant_of(twin, library)


def _digest(variant: tf.Tensor) -> bytes | None:
    """Returns a digest of a dataset's graph, or None if TensorFlow cannot write it.

    TensorFlow numbers each stage in its metadata, so this tells apart two inputs that were built alike.
    """
    graph = whole_graph.message_of(variant)
    if graph is None:
        return None
    last = whole_graph.last_node(graph)
    digest, numbers = hashlib.sha256(), {definition.name: index for index, definition in enumerate(graph.node)}
    for definition in graph.node:
        digest.update(
            f"{definition.op} {[numbers[name.strip('^').partition(':')[0]] for name in definition.input]}".encode()
        )
        # Each write names a table or a variable afresh.
        for name in sorted(set(definition.attr) - (_NOT_COMPARED if definition.name == last.name else {"shared_name"})):
            digest.update(definition.attr[name].SerializeToString(deterministic=True))
    return digest.digest()
