"""Writes and reads a pipeline as a graph that many clients share, and the constants that are one client's own."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._container import manifest
from dataset_serialization._errors import CorruptDataError, SizeLimitError, parsing
from dataset_serialization._graph.ir import arrays, graph_defs, handles, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline, constant
from dataset_serialization._io.file_io import Buffer
from dataset_serialization._rows import leaves, strings
from dataset_serialization._saved_model import canonical
from dataset_serialization._store.core import stored
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._tensorflow import protos, tensors

_MAIN = "pipeline"
_SOURCES = stage_table.FROM_CONSTANTS | stage_table.FROM_SPARSE_SLICES
_SHARED_FROM_BYTES, _MOST_SHARED_BYTES = 2**12, 2**26
_LARGEST_GRAPH = 2**29  # SQLite holds it in one value.


class TooLargeError(SizeLimitError):
    """The pipeline does not fit this form, though a blob may hold it."""


def write(pipeline: Pipeline, header: dict[str, Any], source: Node | None = None) -> tuple[bytes, Any, list[Buffer]]:
    """Returns the pipeline's shared graph, and the header and the parts of its own data.

    In a preprocessing step, `source` is the node that stands for the client.
    """
    nodes = pipeline.nodes()
    constants = [node for node in nodes if node.op == "Const" and not node.controls and not _is_marker(node)]
    is_shared = _shared(nodes, constants)
    shared: list[Any] = []
    own: list[Any] = []
    shared_parts: list[Buffer] = []
    own_parts: list[Buffer] = []
    for node in constants:
        shared.append(_describe(node, shared_parts) if node in is_shared else None)
        if node not in is_shared:
            own.append(_describe(node, own_parts))
    arguments = [(node, node.dtype) for node in constants] + ([(source, ops.VARIANT)] if source else [])
    library = _serialize(pipeline, nodes, arguments)
    graph = stored.make_graph({**header, "tensorflow": tf.__version__, "constants": shared}, [library, *shared_parts])
    if len(graph) > _LARGEST_GRAPH:
        raise TooLargeError(
            f"The graph, with the arrays that its functions close over, passes {_LARGEST_GRAPH:,} bytes."
        )
    facts = {"files": pipeline.outside_files, "recorded": pipeline.recorded}
    return graph, {"constants": own, **{name: value for name, value in facts.items() if value}}, own_parts


def _is_marker(node: Node) -> bool:
    """Returns whether a constant is a negative number, which stands for a default or for no limit."""
    # Those stay in the graph, since `canonical` has to see some of them.
    number = _number(node)
    return number is not None and number < 0


def _number(node: Node) -> int | bool | None:
    """Returns the value of a scalar int64 or bool constant, or None for any other constant."""
    if node.dtype not in (tf.int64.as_datatype_enum, tf.bool.as_datatype_enum):
        return None
    if node.value is not None:
        return None if node.value.shape.rank else node.tensor().numpy().item()
    proto = node.attr("value").tensor
    return None if proto.tensor_shape.dim else tf.make_ndarray(proto).item()


def _shared(nodes: list[Node], constants: list[Node]) -> set[Node]:
    """Returns the constants to keep in the shared graph."""
    # Where a source holds the client's data, a large constant elsewhere, such as a vocabulary, is most likely the same
    # for all clients.
    data = {source for node in nodes if node.op in _SOURCES for source in node.inputs}
    shared, room = set(), float(_MOST_SHARED_BYTES if data else 0)
    for node in constants:
        size = node.definition.ByteSize() if node.value is None else tensors.byte_size(node.value)
        if node not in data and _SHARED_FROM_BYTES <= size <= room:
            shared.add(node)
            room -= size
    return shared


def _serialize(pipeline: Pipeline, nodes: list[Node], arguments: list[tuple[Node, int]]) -> bytes:
    """Returns the pipeline as a library of functions, in which its constants are the main function's arguments."""
    names = canonical.function_names(pipeline.library.reachable(nodes))
    graph = protos.GraphDef()
    functions = graph.library.function
    functions.extend(pipeline.library[name] for name in names)
    graph_defs.fill_function(functions.add(), _MAIN, pipeline.root, arguments, pipeline.library)
    canonical.normalize(functions, names)
    return graph_defs.serialize_message(graph, "The graph, with the arrays that its functions close over,")


def _describe(node: Node, parts: list[Buffer]) -> Any:
    """Returns a constant's entry in the header: a number, or a dtype and a shape. The values go into `parts`."""
    if (number := _number(node)) is not None:
        return number
    value = node.tensor() if node.value is None else node.value
    if value.dtype == tf.variant:
        parts.append(_variant_bytes(value))
    elif isinstance(array := arrays.to_array(value), strings.Strings):
        array = array.trimmed()
        parts += [strings.bytes_of(array.offsets), strings.bytes_of(array.data)]
    else:
        parts.append(strings.bytes_of(array))
    return [value.dtype.name, value.shape.as_list()]


def _variant_bytes(value: tf.Tensor) -> bytes:
    """Returns a composite constant as bytes, or raises `TooLargeError` if they could not be read back."""
    if (proto := tensors.variants_as_proto(value)) is not None:
        with contextlib.suppress(tf.errors.OpError):
            tensors.from_proto(proto)
            return proto.SerializeToString(deterministic=True)
    raise TooLargeError("A ragged, sparse or other composite constant is too large, or cannot be encoded.")


def read(client: Stored, source: Node | None = None) -> Pipeline:
    """Returns the pipeline that `write` stored. It has no element spec yet, and is not audited."""
    header, graph_parts = stored.open_graph(client.graph)
    own_header, own_parts = stored.unpack(client.graph, client.data)
    with parsing("the stored graph"):
        shared, own, own_entries = iter(graph_parts[1:]), iter(own_parts), iter(own_header["constants"])
        arguments = [
            _constant(next(own_entries), own) if entry is None else _constant(entry, shared)
            for entry in header["constants"]
        ]
        library = graph_defs.library_of(protos.GraphDef.FromString(bytes(graph_parts[0])))
        arguments += [source] if source else []
        [root] = graph_defs.parse_function(library.pop(_MAIN), library, arguments).results
        pipeline = Pipeline(root, library, recorded=list(map(str, own_header.get("recorded", ()))))
        pipeline.outside_files = manifest.sizes_of_files(own_header.get("files", {}))
        handles.isolate(pipeline)
    return pipeline


def writer_of(header: dict[str, Any]) -> str:
    """Returns the name of the TensorFlow that wrote a graph, for messages."""
    return f"TensorFlow {header.get('tensorflow', 'of an unknown version')}"


def _constant(entry: Any, parts: Iterator[memoryview]) -> Node:
    """Returns the node for an entry that `_describe` wrote, and takes its values from `parts`."""
    if isinstance(entry, int):
        return constant(entry, tf.bool if isinstance(entry, bool) else tf.int64)
    name, shape = entry
    if name == "variant":
        data = bytes(next(parts))
        tensors.check_is_spelt_out(protos.TensorProto.FromString(data), len(data))
        return constant(tf.io.parse_tensor(data, tf.variant))
    return Node("Const", value=arrays.to_tensor(_array(name, shape, parts), tf.as_dtype(name)))


def _array(dtype: str, shape: Sequence[int], parts: Iterator[memoryview]) -> strings.Array:
    """Returns the array that the next parts hold, without copying them."""
    if min(shape, default=0) < 0:
        raise CorruptDataError("The store is damaged: a constant has a negative size.")
    if dtype != leaves.STRING:
        return np.frombuffer(next(parts), leaves.numpy_dtype(dtype)).reshape(shape)
    offsets = np.frombuffer(next(parts), np.int64).reshape(math.prod(shape) + 1)
    return strings.Strings(shape, offsets, np.frombuffer(next(parts), np.uint8))
