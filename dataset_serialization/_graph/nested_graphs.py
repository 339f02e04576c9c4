"""Turns a graph inside a graph into ordinary nodes and functions, so that every pass and the audit see it."""

import tensorflow as tf

from dataset_serialization._errors import SizeLimitError
from dataset_serialization._graph.analysis.string_sources import Tracer
from dataset_serialization._graph.ir import graph_defs, handles, ops
from dataset_serialization._graph.ir.pipeline import Node, Pipeline
from dataset_serialization._tensorflow import protos

MAX_GRAPHS = 64


def inline(pipeline: Pipeline) -> None:
    """Leaves only the graphs that are computed as the pipeline runs."""
    for _ in range(MAX_GRAPHS + 1):
        tracer = Tracer(pipeline)
        graphs = ((node, tracer.strings(node.inputs[0])) for node in tracer.program.nodes if node.op == ops.FROM_GRAPH)
        found = next(((node, text.values[0]) for node, text in graphs if text.complete and len(text.values) == 1), None)
        if found is None:
            return
        node, serialized = found
        inner = graph_defs.parse_graph(protos.GraphDef.FromString(serialized))
        handles.isolate(inner)
        pipeline.library.update(inner.library)
        if tracer.program.owners.get(node) is None:
            node.become(inner.root)
        else:
            _call_instead(node, inner, pipeline)
    raise SizeLimitError(f"The pipeline holds more than {MAX_GRAPHS} nested graphs, which is the limit.")


def _call_instead(node: Node, inner: Pipeline, pipeline: Pipeline) -> None:
    function = protos.FunctionDef()
    graph_defs.fill_function(function, "", inner.root, [(Node("unused"), tf.string.as_datatype_enum)], inner.library)
    # The consumers name the op's output.
    function.signature.output_arg[0].name = "handle"
    function.ret["handle"] = function.ret.pop("dataset")
    node.definition.op = pipeline.library.add("nested_graph", function)
    node.definition.ClearField("attr")
