"""Turns a graph inside a graph into ordinary nodes and functions, so that every pass and the audit see it."""

import tensorflow as tf

from dataset_serialization._errors import SizeLimitError
from dataset_serialization._graph import emitting, isolation, parsing, paths
from dataset_serialization._graph.pipeline import Node, Pipeline
from dataset_serialization._graph.tracing import Tracer
from dataset_serialization._tensorflow import protos

MAX_GRAPHS = 64
OP = "DatasetFromGraph"


def inline(pipeline: Pipeline) -> None:
    """Leaves only the graphs that are computed as the pipeline runs."""
    for _ in range(MAX_GRAPHS + 1):
        tracer = Tracer(pipeline)
        graphs = ((node, tracer.strings(node.inputs[0])) for node in tracer.nodes() if node.op == OP)
        found = next(((node, text.values[0]) for node, text in graphs if text.complete and len(text.values) == 1), None)
        if found is None:
            return
        node, serialized = found
        inner = parsing.parse_graph(protos.GraphDef.FromString(serialized))
        isolation.isolate(inner)
        pipeline.library.update(inner.library)
        if tracer.function_of(node) is None:
            node.become(inner.root)
        else:
            _call_instead(node, inner, pipeline)
    raise SizeLimitError(f"The pipeline holds more than {MAX_GRAPHS} nested graphs, which is the limit.")


def _call_instead(node: Node, inner: Pipeline, pipeline: Pipeline) -> None:
    function = protos.FunctionDef()
    emitting.fill_function(function, "", inner.root, [(Node("unused"), tf.string.as_datatype_enum)], inner.library)
    # The consumers name the op's output.
    function.signature.output_arg[0].name = "handle"
    function.ret["handle"] = function.ret.pop("dataset")
    node.definition.op = paths.add_function(pipeline.library, "nested_graph", function)
    node.definition.ClearField("attr")
