"""Wraps a pipeline in the least SavedModel from which `tf.saved_model.load` gives a `dataset_fn`."""

import functools
import inspect
import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization._container.manifest import TensorEntry
from dataset_serialization._graph.ir import graph_defs, ops, path_functions
from dataset_serialization._graph.ir.pipeline import ARGUMENT, Library, Node, Pipeline, fill_shape, make
from dataset_serialization._saved_model import canonical, file_members, tensor_members
from dataset_serialization._structure import codec, containers
from dataset_serialization._tensorflow import protos, specs

NAME = "saved_model.pb"
PIPELINE = "pipeline"  # Builds the dataset from the large tensors. The package's reader runs this one.
_DATASET_FN = "dataset_fn"  # Reads those tensors from the assets, and calls the above.
_ASSET_NODE = 3


def encode(
    pipeline: Pipeline, used: list[str], large: Sequence[Node], entries: Sequence[TensorEntry], element_spec: Any
) -> tuple[bytes, dict[str, str]]:
    """Returns `saved_model.pb`, and the stored name of each of the `used` functions. The spec comes as its JSON."""
    library = pipeline.library
    names = canonical.function_names(used)
    groups = [name for name in pipeline.embedded if name in names]
    model = protos.SavedModel.FromString(_shell(json.dumps(element_spec), tuple(entries), bool(groups)))
    functions = model.meta_graphs[0].graph_def.library.function
    for name in names:
        functions.append(_in_assets(library[name], groups.index(name)) if name in groups else library[name])
    graph_defs.fill_function(functions.add(), PIPELINE, pipeline.root, [(node, node.dtype) for node in large], library)
    canonical.normalize(functions[1:], names)
    return graph_defs.serialize_message(model, "The graph, with the arrays that its functions close over,"), names


def decode(data: bytes) -> tuple[protos.FunctionDef, Library]:
    """Returns the function that builds the pipeline, and the functions that it calls, from `saved_model.pb`."""
    [graph] = protos.SavedModel.FromString(data).meta_graphs
    library = graph_defs.library_of(graph.graph_def)
    del library[_DATASET_FN]
    return library.pop(PIPELINE), library


def _in_assets(current: protos.FunctionDef, group: int) -> protos.FunctionDef:
    """Returns a path function that finds embedded files among the assets, as plain TensorFlow needs."""
    return path_functions.named_like(path_functions.in_assets(file_members.subfolder(group)), current)


def _fill_dataset_fn(function: protos.FunctionDef, entries: Sequence[TensorEntry], has_files: bool) -> None:
    """Builds the function that plain TensorFlow calls. It reads the large tensors, and calls the pipeline."""
    folder = Node(ARGUMENT)
    loaded = [tensor_members.loading_nodes(folder, *numbered) for numbered in enumerate(entries)]
    call = make(
        "StatefulPartitionedCall", loaded, Tin=[tf.as_dtype(entry.dtype) for entry in entries], Tout=[tf.variant]
    )
    call.definition.attr["f"].func.name = PIPELINE
    if has_files:
        variable = make(
            "VarHandleOp", dtype=tf.string, shape=tf.TensorShape([]), shared_name=path_functions.FOLDER_VARIABLE
        )
        call.controls = [make("AssignVariableOp", [variable, folder], dtype=tf.string)]
    graph_defs.fill_function(
        function, _DATASET_FN, call, [(folder, ops.STRING)] if entries or has_files else [], Library()
    )


@functools.lru_cache(maxsize=64)
def _shell(element_spec: str, entries: tuple[TensorEntry, ...], has_files: bool) -> bytes:
    """Returns the SavedModel without the pipeline's own functions. That depends only on types and shapes."""
    model = protos.SavedModel(saved_model_schema_version=1)
    graph = model.meta_graphs.add()
    graph.meta_info_def.tags.append(tf.saved_model.SERVING)
    graph.meta_info_def.tensorflow_version = tf.__version__
    graph.meta_info_def.stripped_default_attrs = True
    graph.graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
    objects = graph.object_graph_def
    root, function, signature_map = (objects.nodes.add() for _ in range(3))
    for node, identifier in ((root, "_generic_user_object"), (signature_map, "signature_map")):
        node.user_object.identifier = identifier
        node.user_object.version.producer = node.user_object.version.min_consumer = 1
    root.children.add(node_id=1, local_name=_DATASET_FN)
    root.children.add(node_id=2, local_name="signatures")
    function.function.concrete_functions.append(_DATASET_FN)
    no_arguments = inspect.FullArgSpec([], None, None, None, [], None, {})
    function.function.function_spec.fullargspec.CopyFrom(specs.encode_structure(no_arguments))
    function.function.function_spec.input_signature.CopyFrom(specs.encode_structure(()))
    concrete = objects.concrete_functions[_DATASET_FN]
    concrete.canonicalized_input_signature.CopyFrom(specs.encode_structure(((), {})))
    spec = codec.decode(json.loads(element_spec), stand_ins=True)
    _fill_signature(concrete.output_signature, tf.data.DatasetSpec(spec))
    _fill_dataset_fn(graph.graph_def.library.function.add(), entries, has_files)
    if entries or has_files:
        # The one asset is the folder itself.
        graph.asset_file_def.add(filename=".")
        objects.nodes.add().asset.SetInParent()
        root.children.add(node_id=_ASSET_NODE, local_name="assets_folder")
        concrete.bound_inputs.append(_ASSET_NODE)
    return model.SerializeToString(deterministic=True)


@functools.cache
def empty_checkpoint() -> dict[str, bytes]:
    """Returns the files of a checkpoint with no variables, by name. TensorFlow's loader insists on one."""
    folder = f"ram://{uuid.uuid4().hex}"
    objects = tf.constant(protos.TrackableObjectGraph(nodes=[{}]).SerializeToString())
    tf.raw_ops.SaveV2(
        prefix=f"{folder}/variables",
        tensor_names=["_CHECKPOINTABLE_OBJECT_GRAPH"],
        shape_and_slices=[""],
        tensors=[objects],
    )
    files = {}
    for name in ("variables.index", "variables.data-00000-of-00001"):
        files[f"variables/{name}"] = tf.io.read_file(f"{folder}/{name}").numpy()
        tf.io.gfile.remove(f"{folder}/{name}")
    return files


_MAX_DEPTH = 16  # Protobuf parses messages to a depth of 100.


def _fill_signature(value: protos.StructuredValue, spec: Any, depth: int = 0) -> None:
    """Describes `spec` in the nearest containers that a SavedModel has, with its leaves in the same order."""
    if type(spec) is tf.TensorSpec:
        value.tensor_spec_value.dtype = spec.dtype.as_datatype_enum
        fill_shape(value.tensor_spec_value.shape, spec.shape)
    elif isinstance(spec, tf.data.DatasetSpec) and depth < _MAX_DEPTH:
        value.type_spec_value.type_spec_class = protos.TypeSpecProto.DATA_DATASET_SPEC
        element_spec, shape = specs.state_of(spec)
        state = value.type_spec_value.type_state.tuple_value.values
        _fill_signature(state.add(), element_spec, depth + 2)
        fill_shape(state.add().tensor_shape_value, shape)
    elif isinstance(spec, tf.TypeSpec):
        encoded = specs.encode_built_in(spec) if depth < _MAX_DEPTH else None
        if encoded is None:
            flat = [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in specs.flat_tensor_specs(spec)]
            _fill_signature(value, flat[0] if len(flat) == 1 else tuple(flat), depth)
        else:
            value.CopyFrom(encoded)
    else:
        _fill_container(value, spec, depth)


def _fill_container(value: protos.StructuredValue, spec: Any, depth: int) -> None:
    """Describes a container as a dict, a namedtuple or a tuple, whichever comes nearest."""
    names, children = containers.children(spec) if depth < _MAX_DEPTH else (None, specs.flatten(spec))
    if names is not None and isinstance(spec, Mapping) and all(type(name) is str and _is_utf8(name) for name in names):
        value.dict_value.SetInParent()
        slots = [value.dict_value.fields[name] for name in names]
    elif names and not isinstance(spec, Mapping) and not any(name.startswith("_") for name in names):
        value.named_tuple_value.name = name if (name := type(spec).__name__).isidentifier() else "Element"
        slots = [value.named_tuple_value.values.add(key=name).value for name in names]
    else:
        value.tuple_value.SetInParent()
        slots = [value.tuple_value.values.add() for _ in children]
    for slot, child in zip(slots, children, strict=True):
        _fill_signature(slot, child, depth + 1)


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
