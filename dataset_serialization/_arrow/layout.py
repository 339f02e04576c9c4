"""Says which Arrow column holds which part of an element, and what a schema's metadata records.

A container is a struct, and a tensor is one level of lists for each axis. Arrow's types cannot tell a tuple from a
dict, or a ragged tensor from a dense one, so the metadata also holds the element spec. See docs/formats/blob.md.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dataset_serialization._arrow.refusals import Unfit
from dataset_serialization._errors import SerializationError, parsing, warn
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows import strings
from dataset_serialization._rows.form import Form
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._structure import plain_codec

FieldPath = tuple[str, ...]  # The names that lead from the element to one of its fields.

BATCH_BYTES = 2**23  # About so much is converted at once, in either direction.
CLIENT_ID = "client_id"
BARE_TENSOR = "value"
SHAPED_PARTS = ("data", "shape")  # The struct of a tensor that lists cannot hold, as in Arrow's variable-shape tensor.

_OWN_KEY, _HUGGING_FACE_KEY = b"dataset_serialization", b"huggingface"
_VERSION = 1
_SPARSE_PARTS = ("indices", "values", "dense_shape")
_MEDIA = ("Image", "Audio", "Video", "Pdf")


@dataclasses.dataclass(frozen=True)
class Node:
    """A part of an element spec: a dense or ragged tensor, or something that is a struct in Arrow.

    Attributes:
        document: its JSON.
        position: that of its first column in a `Table` of the elements.
        leaf: set for a tensor, and for a sparse tensor, whose children are its three parts.
        children: the struct's fields by name. Those that hold no tensor, such as a `None`, are left out.
    """

    document: Any
    position: int
    leaf: Leaf | None = None
    children: Mapping[str, "Node"] = dataclasses.field(default_factory=dict)


def of_spec(document: Any) -> Node:
    """Returns the tree of an element spec's JSON. The root's children are the columns."""
    root = _node(document, _numbered(Form(document).leaves))
    return root if root.leaf is None else Node(document, 0, children={BARE_TENSOR: root})


def _numbered(leaves: Sequence[Leaf]) -> Iterator[tuple[int, Leaf]]:
    """Yields each leaf with the position of its first column."""
    position = 0
    for leaf in leaves:
        yield position, leaf
        position += len(leaf_kinds.fields([leaf]))


def _node(document: Any, leaves: Iterator[tuple[int, Leaf]]) -> Node:
    """Returns the tree under one node of the JSON, and takes its leaves from `leaves`."""
    if document["type"] in ("tensor", "ragged", "sparse", "dataset"):
        position, leaf = next(leaves)
        parts = zip(_SPARSE_PARTS, leaf.parts, strict=True) if leaf.kind == leaf_kinds.SPARSE else ()
        children = {name: Node(None, position + index, part) for index, (name, part) in enumerate(parts)}
        return Node(document, position, leaf, children)
    entries = _entries(document)
    flat_order = sorted(entries) if document["type"] in plain_codec.MAPPING_KINDS else entries
    nodes = {key: _node(entries[key], leaves) for key in flat_order}
    children = {name_of(key): nodes[key] for key in entries if nodes[key].leaf or nodes[key].children}
    return Node(document, min((child.position for child in children.values()), default=0), None, children)


def _entries(container: Any) -> dict[Any, Any]:
    """Returns the JSON of a container's children, by key, by field name or by position."""
    if container["type"] == "none":
        return {}
    keys: Sequence[Any]
    if container["type"] in plain_codec.MAPPING_KINDS:
        keys = [plain_codec.Decoder(stand_ins=True).decode(key, 0) for key in container["keys"]]
    elif container["type"] == "extension":
        fields = (entry["items"] for entry in container["state"])
        keys = [name for name, field in fields if field in container["items"]]
    else:
        keys = container.get("fields") or range(len(container["items"]))
    return dict(zip(keys, container["items"], strict=True))


def name_of(key: Any) -> str:
    """Returns the name of the column for a dict's key, a tuple's position or a DataFrame's label."""
    return key.decode(errors="backslashreplace") if isinstance(key, bytes) else str(key)


def dotted(path: FieldPath) -> str:
    """Returns a nested field's name as users write it: `outer.inner`."""
    return ".".join(path)


def as_lists(values: pa.Array, sizes: np.ndarray) -> pa.Array:
    """Cuts an array into lists of these sizes."""
    return pa.ListArray.from_arrays(narrow_offsets(strings.offsets_of(sizes)), values)


def narrow_offsets(offsets: np.ndarray) -> np.ndarray:
    """Returns offsets as the int32 of Arrow's lists and strings, which every reader of Arrow takes."""
    if offsets[-1] >= 2**31:
        raise Unfit("more than 2**31 values or bytes", "Arrow's lists and strings hold no more. Split that value.")
    return offsets.astype(np.int32)


def as_tensors(values: pa.Array, shapes: np.ndarray, known: Sequence[int | None], first_axis: int = 0) -> pa.Array:
    """Nests the flat values of several tensors into lists, with one level for each axis from `first_axis` on.

    Args:
        values: those of all the tensors, end to end.
        shapes: a matrix with each tensor's shape.
        known: the size of each axis, or None where the tensors may differ. A known size gives lists of a fixed size.
        first_axis: the outermost axis to make lists for.
    """
    if (lost := first_shape_that_lists_lose(shapes, known)) is not None:
        what = f"an empty tensor of the shape {lost}, whose last sizes nested lists cannot keep,"
        raise Unfit(what, "Give those axes one size in all rows, as tf.ensure_shape does, or drop that row.")
    for axis in reversed(range(first_axis, len(known))):
        if known[axis]:  # Parquet has no lists of the fixed size 0.
            values = pa.FixedSizeListArray.from_arrays(values, known[axis])
        else:
            values = as_lists(values, np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
    return values


def first_shape_that_lists_lose(shapes: np.ndarray, known: Sequence[int | None]) -> tuple[int, ...] | None:
    """Returns a shape such as (0, 5), if the 5 is not known: as lists it is `[]`, which comes back as (0, 0)."""
    for axis in range(1, len(known)):
        if known[axis] is None:
            is_lost = (shapes[:, :axis] == 0).any(axis=1) & (shapes[:, axis] > 0)
            if is_lost.any():
                return tuple(shapes[is_lost.argmax()].tolist())
    return None


@dataclasses.dataclass(frozen=True)
class Notes:
    """What a schema's metadata says about the columns.

    Attributes:
        spec: the tree of the elements that this package wrote the table from.
        has_client_ids: whether it wrote them from a store, and added the column `client_id`.
        class_names: the names of each label's classes, by the label's dotted name.
        media: Hugging Face's image and audio fields, which are structs of `bytes` and `path`.
    """

    spec: Node | None = None
    has_client_ids: bool = False
    class_names: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    media: frozenset[FieldPath] = frozenset()

    @classmethod
    def of_metadata(cls, metadata: Mapping[bytes, bytes]) -> "Notes":
        """Reads a schema's metadata. The columns do not depend on it, so what cannot be read is only a warning."""
        try:
            with parsing("the table's metadata"):
                return cls._parsed(metadata)
        except SerializationError as error:
            warn(f"{error}. The columns are read as those of any other table.")
            return cls()

    @classmethod
    def _parsed(cls, metadata: Mapping[bytes, bytes]) -> "Notes":
        described = json.loads(metadata.get(_HUGGING_FACE_KEY, "{}")).get("info", {}).get("features") or {}
        features = dict(_features(described, ()))
        names = {dotted(path): feature["names"] for path, feature in features.items() if feature.get("names")}
        media = frozenset(path for path, feature in features.items() if feature["_type"] in _MEDIA)
        if _OWN_KEY not in metadata:
            return cls(class_names=names, media=media)
        own = json.loads(metadata[_OWN_KEY])
        if own["version"] > _VERSION:
            raise SerializationError("A newer release of dataset-serialization described the table's elements")
        return cls(of_spec(own["element_spec"]), bool(own["client_id"]), {**own["class_names"], **names}, media)

    def to_metadata(self, schema: pa.Schema) -> dict[bytes, bytes]:
        """Returns the metadata for a schema. Class names are also written as Hugging Face's `datasets` reads them."""
        assert self.spec is not None
        own = {
            "version": _VERSION,
            "element_spec": self.spec.document,
            "client_id": self.has_client_ids,
            "class_names": self.class_names,
        }
        metadata = {_OWN_KEY: json.dumps(own).encode()}
        labels = {
            field.name: {"names": self.class_names[field.name], "_type": "ClassLabel"}
            for field in schema
            if field.name in self.class_names and field.type == pa.int64()
        }
        if labels:
            metadata[_HUGGING_FACE_KEY] = json.dumps({"info": {"features": labels}}).encode()
        return metadata


def _features(described: Any, path: FieldPath) -> Iterator[tuple[FieldPath, dict[str, Any]]]:
    """Yields each innermost feature in Hugging Face's JSON, with its path. A list adds nothing to a path."""
    if isinstance(described, list):
        yield from _features(described[0], path)
    elif not isinstance(described.get("_type"), str):
        for name, child in described.items():
            yield from _features(child, (*path, name))
    elif "feature" in described:
        yield from _features(described["feature"], path)
    else:
        yield path, described
