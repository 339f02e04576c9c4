"""Finds the stages that cannot travel as a graph."""

import tensorflow as tf

from dataset_serialization._graph import audit, binding, ops, paths, randomness, running
from dataset_serialization._graph.checkpoints import Checkpoint
from dataset_serialization._graph.passes.resources import Resources
from dataset_serialization._graph.pipeline import OPAQUE, Node, Pipeline
from dataset_serialization._tensorflow import protos, runtime

RANDOM_CACHE = "keeps random values"
_KEEPING_VALUES = ops.CACHES | ops.SNAPSHOTS
_CALLBACKS = {
    "EagerPyFunc": "calls Python (py_function, or debug mode)",
    "GeneratorDataset": "runs a Python generator (from_generator)",
    "PyFunc": "calls Python (numpy_function)",
    "PyFuncStateless": "calls Python (numpy_function)",
}


def find(pipeline: Pipeline, resources: Resources) -> dict[Node, str]:
    """Returns, for each such stage, what it does."""
    stages = [node for node in pipeline.nodes() if node.op != "Const"]
    reasons = {stage: why for stage in stages if (why := _why_not(stage, pipeline, resources))}
    if any(stage.op in _KEEPING_VALUES for stage in stages):
        reasons |= _caches_to_record(stages, pipeline, resources, reasons)
    return reasons


def _why_not(stage: Node, pipeline: Pipeline, resources: Resources) -> str | None:
    if stage.op == OPAQUE:
        return "is one that TensorFlow cannot write as a graph"
    if resources and any(resources.get(source, True) is None for source in stage.inputs):
        return "uses an iterator or another resource that exists only in this process"
    library = pipeline.library
    functions = library.reachable([stage])
    # The stage is behind from_variant, so nothing tells which files those are.
    if any(name.startswith(paths.EMBEDDED_PATH) and name not in pipeline.embedded for name in functions):
        return "reads the embedded files of a restored dataset"
    inner = [definition for name in functions if name not in pipeline.embedded for definition in library[name].node_def]
    for definition in (stage.definition, *inner):
        if why := audit.why_never(definition, library):
            if definition.op in ops.PYTHON:
                generates = any(other.op == "GeneratorDataset" for other in (stage.definition, *inner))
                return _CALLBACKS["GeneratorDataset" if generates else definition.op]
            return f"has the op {definition.op}, which {why}"
    if named := next(filter(_finds_state_by_name, inner), None):
        return f"finds a resource of this process by its name, with {named.op}"
    return None


def _finds_state_by_name(definition: protos.NodeDef) -> bool:
    name = ops.attr(definition, "shared_name").s
    is_private = name == runtime.ANONYMOUS_NAME or name.startswith(b"isolated_")
    return (bool(name) and not is_private) or ops.attr(definition, "use_node_name_sharing").b


def _caches_to_record(
    stages: list[Node], pipeline: Pipeline, resources: Resources, reasons: dict[Node, str]
) -> dict[Node, str]:
    """A cache has to be recorded where running its input again could give other values than it holds, or will."""
    random: set[Node] = set()
    changeable = {node for node, resource in resources.items() if resource and resource.is_mutable}
    if changeable and not pipeline.op_names() & ops.MUTATIONS:
        changeable = {node for node in changeable if node.definition.name != binding.PRIVATE_MARK}
    caches = {}
    for stage in stages:
        if randomness.varies(stage, pipeline.library) or randomness.is_open_stream(stage) or random & {*stage.inputs}:
            random.add(stage)
        if stage in reasons or changeable & {*stage.inputs}:
            changeable.add(stage)
        if stage.op not in _KEEPING_VALUES or not (stage in random or stage in changeable):
            continue
        variant = running.variant_of(stage, pipeline.library)
        if running.cardinality(variant) == tf.data.INFINITE_CARDINALITY:
            continue  # It never fills.
        if stage in random:
            caches[stage] = RANDOM_CACHE
        elif _is_filled(stage, variant):
            caches[stage] = "holds values that its input may not give again"
        else:
            continue
        random.discard(stage)
        changeable.discard(stage)
    return caches


def _is_filled(cache: Node, variant: tf.Tensor) -> bool:
    if cache.op in ops.SNAPSHOTS:
        return tf.io.gfile.exists(cache.scalar("path"))
    if not paths.is_memory_cache(cache):
        return tf.io.gfile.exists(cache.scalar("filename") + b".index")
    try:
        state = Checkpoint(running.without_lookahead(variant), running.flat_specs(cache))
    except tf.errors.OpError:  # Recording is exact in either case.
        return True
    return any(state.entries_with("cache_completed"))
