"""Reads the zipped SavedModels that TensorFlow Federated 0.13.1 wrote."""

from typing import Any

import tensorflow as tf

from dataset_serialization._container.manifest import Manifest
from dataset_serialization._errors import CorruptDataError, SerializationError
from dataset_serialization._graph.ir import graph_defs, ops
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, copy_function, topological_order
from dataset_serialization._structure import codec
from dataset_serialization._tensorflow import protos, specs

FORMAT_VERSION = 0
_MAX_CALL_DEPTH = 8


def decode(data: bytes) -> tuple[Manifest, Pipeline]:
    """Returns a manifest and the pipeline for the `saved_model.pb` of such a blob.

    The graph comes from the function that creates the dataset, and the spec from the signature of `dataset_fn`.
    """
    [graph] = protos.SavedModel.FromString(data).meta_graphs
    objects, library = graph.object_graph_def, graph_defs.library_of(graph.graph_def)
    creator = _function_at(objects, "dataset", "_variant_tracker", "_create_resource")
    if library[creator].signature.input_arg:
        raise CorruptDataError("The zip is a SavedModel whose dataset needs assets, which this package did not write.")
    [root] = graph_defs.parse_function(library[creator], library).results
    for _ in range(_MAX_CALL_DEPTH):
        if root.op == "Identity":
            root = root.inputs[0]
        elif root.op in ops.CALLS:
            [root] = graph_defs.parse_function(library[root.attr("f").func.name], library, root.inputs).results
    # The nodes came out of functions that only the SavedModel's loader calls.
    used = Library({name: copy_function(library[name]) for name in library.reachable(topological_order([root]))})
    pipeline = Pipeline(root, used)
    signature = objects.concrete_functions[_function_at(objects, "dataset_fn")].output_signature
    element_spec = specs.decode_structure(signature).element_spec
    version = graph.meta_info_def.tensorflow_version
    if version.startswith(("1.", "2.0.", "2.1.", "2.2.", "2.3.")):
        _refuse_old_ragged_sources(pipeline, element_spec, version)
    manifest = Manifest(
        codec.encode(element_spec),
        int(tf.data.UNKNOWN_CARDINALITY),
        writer={"tensorflow": version},
        format_version=FORMAT_VERSION,
    )
    return manifest, pipeline


def _function_at(objects: Any, *path: str) -> str:
    """Returns the name of the function at a path of attributes in the object graph."""
    node = objects.nodes[0]
    for name in path:
        children = {child.local_name: child.node_id for child in node.children}
        if name not in children:
            raise CorruptDataError("The zip has no manifest.json, and is not a dataset of TensorFlow Federated either.")
        node = objects.nodes[children[name]]
    return node.function.concrete_functions[0]


def _refuse_old_ragged_sources(pipeline: Pipeline, element_spec: Any, version: str) -> None:
    """Raises `SerializationError` for ragged constants from before TensorFlow 2.4, which changed their encoding."""

    def is_variant(node: Node) -> bool:
        return node.op == "Const" and node.dtype == ops.VARIANT

    is_ragged = any(isinstance(leaf, tf.RaggedTensorSpec) for leaf in specs.flatten(element_spec))
    if (is_ragged or "RaggedTensorFromVariant" in pipeline.op_names()) and any(map(is_variant, pipeline.nodes())):
        raise SerializationError(
            f"The blob holds ragged tensors in the encoding of TensorFlow {version}, which later versions cannot read. "
            "Load it with that version, and write the values and the row lengths as dense tensors."
        )
