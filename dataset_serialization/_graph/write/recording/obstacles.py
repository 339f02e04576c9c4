"""Finds the stages that cannot travel as a graph."""

from collections.abc import Collection

from dataset_serialization._graph.analysis import effects
from dataset_serialization._graph.ir import ops, path_functions, stage_table
from dataset_serialization._graph.ir.pipeline import OPAQUE, Node, Pipeline
from dataset_serialization._graph.write.capture.resources import Resources
from dataset_serialization._graph.write.recording import caches
from dataset_serialization._tensorflow import protos, runtime

_CALLBACKS = {
    "EagerPyFunc": "calls Python (py_function, or debug mode)",
    stage_table.FROM_GENERATOR.op: "runs a Python generator (from_generator)",
    "PyFunc": "calls Python (numpy_function)",
    "PyFuncStateless": "calls Python (numpy_function)",
}


def find(pipeline: Pipeline, resources: Resources, unpicklable: dict[Node, str] | None = None) -> dict[Node, str]:
    """Returns each stage that cannot travel, with what it does, in words that follow its name in a message.

    Where Python functions travel as code, `unpicklable` has the stages whose functions cannot, with the reasons.
    """
    stages = [node for node in pipeline.nodes() if node.op != "Const"]
    reasons = every = {stage: why for stage in stages if (why := _why_not(stage, pipeline, resources))}
    if unpicklable is not None:
        reasons = {stage: why for stage in every if (why := _why_not(stage, pipeline, resources, ops.PYTHON))}
        reasons |= {stage: f"{every[stage]}, which cannot be pickled ({why})" for stage, why in unpicklable.items()}
    if any(stage.op in stage_table.STORING for stage in stages):
        reasons |= caches.to_record(stages, pipeline, resources, every)
    return reasons


def is_python(why: str) -> bool:
    """Whether a stage with this reason would stay lazy if its function travelled as code."""
    return why in _CALLBACKS.values()


def _why_not(stage: Node, pipeline: Pipeline, resources: Resources, allowed: Collection[str] = ()) -> str | None:
    """Returns what keeps one stage from travelling, or None. The ops in `allowed` are no obstacle."""
    if stage.op == OPAQUE:
        return "is one that TensorFlow cannot write as a graph"
    if resources and any(resources.get(source, True) is None for source in stage.inputs):
        return "uses an iterator or another resource that exists only in this process"
    library = pipeline.library
    functions = library.reachable([stage])
    # The stage is behind from_variant, so nothing tells which files those are.
    if any(name.startswith(path_functions.EMBEDDED_PATH) and name not in pipeline.embedded for name in functions):
        return "reads the embedded files of a restored dataset"
    inner = [definition for name in functions if name not in pipeline.embedded for definition in library[name].node_def]
    for definition in (stage.definition, *inner):
        if definition.op not in allowed and (why := effects.why_never(definition, library)):
            if definition.op in ops.PYTHON:
                generates = any(other.op in stage_table.FROM_GENERATOR for other in (stage.definition, *inner))
                return _CALLBACKS[stage_table.FROM_GENERATOR.op if generates else definition.op]
            return f"has the op {definition.op}, which {why}"
    if named := next(filter(_finds_state_by_name, inner), None):
        return f"finds a resource of this process by its name, with {named.op}"
    return None


def _finds_state_by_name(definition: protos.NodeDef) -> bool:
    """Whether an op shares a resource through a name, which would mean another one in another process."""
    name = ops.attr(definition, "shared_name").s
    is_private = name == runtime.ANONYMOUS_NAME or name.startswith(b"isolated_")
    return (bool(name) and not is_private) or ops.attr(definition, "use_node_name_sharing").b
