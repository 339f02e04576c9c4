"""Runs an ordered list of passes over a pipeline, and checks that a pipeline is well formed."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from dataset_serialization._graph.ir import layouts, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline

# A pass takes a pipeline and what its list shares. It returns a new pipeline, or None if it changed that one in place.
Pass = Callable[[Pipeline, Any], Pipeline | None]
# Each is called with the name of a pass and the pipeline after it. The tests validate here, and the docs print.
observers: list[Callable[[str, Pipeline], None]] = []


def run(passes: Iterable[Pass], pipeline: Pipeline, context: Any) -> Pipeline:
    """Returns the pipeline after each of the passes in turn."""
    for each in passes:
        pipeline = each(pipeline, context) or pipeline
        for observer in observers:
            observer(each.__name__.lstrip("_"), pipeline)
    return pipeline


def validate(pipeline: Pipeline) -> None:
    """Raises `ValueError` if a node does not fit its op, its inputs or its function.

    TensorFlow reports such a fault only when the dataset is built or iterated, far from the pass that made it.
    """
    for node in pipeline.nodes():  # That refuses a cycle.
        if problem := _problem(node, pipeline):
            raise ValueError(f"The node {node.op} {problem}.")


def _problem(node: Node, pipeline: Pipeline) -> str | None:
    """Returns what is wrong with a node, as words that follow its name; or None."""
    library, known = pipeline.library, ops.signature(node.op)
    if missing := [name for name in library.called_by(node.definition) if name not in library]:
        return f"calls the function {missing[0]}, which the library lacks"
    if known is None or not node.is_op:
        return None
    spans = dict(ops.argument_spans(known.definition.input_arg, node.definition))
    if len(node.inputs) != (expected := sum(map(len, spans.values()))):
        return f"has {len(node.inputs)} inputs, and its op takes {expected}"
    source = node.input("input_dataset")
    taken = [dtype for dtype, _ in layouts.flat_layout(source)] if source else []
    if not taken:  # Not every input declares its elements.
        return None
    if node.op in stage_table.UNCHANGED and taken != [dtype for dtype, _ in layouts.flat_layout(node)]:
        return "declares other types than its input, whose elements it gives"
    if node.op in stage_table.PER_ELEMENT:
        [function] = library.called_by(node.definition)
        given = len(spans.get("initial_state", ())) + len(taken) + len(spans["other_arguments"])
        if given != (wanted := len(library[function].signature.input_arg)):
            return f"passes {given} tensors to a function that takes {wanted}"
    return None


# A generator that builds a node. It yields another such generator to call it, and is sent that one's node.
Steps = Generator[Any, Any, Node]
_Result = TypeVar("_Result")


def recurse(steps: Generator[Any, Any, _Result]) -> _Result:
    """Runs a recursive function on a pipeline that may have more stages than Python's stack has room for.

    The function is a generator. Where it would call `depth(node)`, it writes `(yield depth(node))`:

        def depth(node):
            return 1 + (yield depth(node.inputs[0])) if node.inputs else 0

        recurse(depth(root))
    """
    stack: list[Generator[Any, Any, Any]] = [steps]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as finished:
            stack.pop()
            result = finished.value
    return result
