"""Reads the leaves and the containers of an element spec from its JSON, without TensorFlow."""

import collections
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from dataset_serialization import _pickling
from dataset_serialization._errors import SerializationError, parsing
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.packing import Packer
from dataset_serialization._structure import classes, containers, plain_codec

Builder = Callable[[Sequence[Any]], Any]  # From the values of all the leaves to a part of an element.


class Form:
    """Knows the leaves of one element spec, and how to put their values back into its containers.

    Make it once, and use it for any number of tables.

    Args:
        element_spec: the JSON that `codec.encode` returns.

    Attributes:
        leaves: the leaves, in the order in which tf.data flattens them.
        inner: the form of the elements of each leaf that is a dataset, by the leaf's position.
        build: puts one value for each leaf into the containers.

    Raises:
        SerializationError: the elements hold something that only TensorFlow can read.
    """

    def __init__(self, element_spec: Any, depth: int = 0) -> None:
        self.element_spec = element_spec
        self.leaves: list[Leaf] = []
        self.inner: dict[int, Form] = {}
        self._decoder = plain_codec.Decoder(stand_ins=True)
        with parsing("the element spec"):
            self.build = self._builder(element_spec, depth)

    def __reduce__(self) -> Any:
        return _pickling.unpickle_form, (json.dumps(self.element_spec),)

    @functools.cached_property
    def packer(self) -> Packer:
        return Packer(self.leaves)

    def _builder(self, node: Any, depth: int) -> Builder:
        """Appends the leaves under `node` to `leaves`, and returns the function that builds that part of an element."""
        plain_codec.check_depth(depth, stored=True)
        kind = node["type"]
        if kind == "none":
            return lambda values: None
        if kind in ("tensor", "ragged", "sparse", "dataset"):
            position = len(self.leaves)
            self.leaves.append(self._leaf(node, depth))
            return lambda values: values[position]
        if kind == "extension":
            return self._extension(node, depth)
        if kind in plain_codec.MAPPING_KINDS:
            keys = [self._decoder.decode(key, depth + 1) for key in node["keys"]]
            nodes = dict(zip(keys, node["items"], strict=True))
            by_key = {key: self._builder(nodes[key], depth + 1) for key in sorted(keys)}
            ordered, make = [(key, by_key[key]) for key in keys], self._decoder.mapping_class(node)
            return lambda values: make({key: build(values) for key, build in ordered})
        if kind not in ("tuple", "namedtuple", "attrs", "custom"):
            raise _only_for_tensorflow(node.get("class", {}).get("name", kind))
        builders = [self._builder(item, depth + 1) for item in node["items"]]
        join = tuple if kind == "tuple" else self._record_class(node, depth)
        return lambda values: join([build(values) for build in builders])

    def _record_class(self, node: Any, depth: int) -> Callable[[list[Any]], Any]:
        """Returns a function that builds a namedtuple, an attrs class or a custom container from its children.

        If the class is not loaded, the function builds a dict, or a tuple if the fields have no names.
        """
        names, kind = node["fields"], node["type"]
        if names is not None and len(set(names)) != len(node["items"]):
            raise ValueError("the fields and the items differ in number")
        if kind == "namedtuple":
            cls = classes.find(node["class"], tuple, lambda cls: getattr(cls, "_fields", None) == tuple(names))
        elif kind == "attrs":
            cls = classes.find(node["class"], object, lambda cls: containers.attrs_fields(cls) == names)
        else:
            metadata = self._decoder.decode(node["metadata"], depth + 1)
            if custom := self._decoder.custom_class(node, metadata, tuple(object() for _ in node["items"])):
                return lambda items: custom.__tf_unflatten__(metadata, tuple(items))
            cls = None
        if cls is not None:
            return lambda items: cls(*items)
        return tuple if names is None else lambda items: dict(zip(names, items, strict=True))

    def _extension(self, node: Any, depth: int) -> Builder:
        """Returns the builder for an extension type. It builds a dict, because the class would need tensors."""
        fields = collections.OrderedDict(entry["items"] for entry in node["state"])
        tensors = [name for name, field in fields.items() if isinstance(field, dict) and field["type"] == "tensor"]
        if [fields[name] for name in tensors] != node["items"]:
            raise _only_for_tensorflow(node["class"]["name"])
        builders = {name: self._builder(fields[name], depth + 1) for name in tensors}
        constants = {name: self._decoder.decode(fields[name], depth + 1) for name in fields if name not in builders}
        return lambda values: {name: builders[name](values) if name in builders else constants[name] for name in fields}

    def _leaf(self, node: Any, depth: int) -> Leaf:
        """Returns the `Leaf` for a node, and for a nested dataset also adds its form to `inner`."""
        kind = node["type"]
        if kind == "dataset":
            inner = self.inner[len(self.leaves)] = Form(node["state"][0], depth + 1)
            if node["state"][1]["value"] != [] or not inner.leaves:
                raise _only_for_tensorflow("batch of datasets")
            return leaf_kinds.dataset(inner.leaves)
        if kind == "tensor":
            leaf = leaf_kinds.tensor(str(node["dtype"]), plain_codec.dimensions(node["shape"]))
        else:
            shape, dtype, *rest = (self._decoder.decode(part, depth + 1) for part in node["state"])
            if kind == "ragged" and (rest[1] not in ("int32", "int64") or not 0 <= (rest[0] or 0) < len(shape or [0])):
                raise ValueError("a ragged spec is not valid")
            leaf = leaf_kinds.ragged(dtype, shape, *rest) if kind == "ragged" else leaf_kinds.sparse(dtype, shape)
        if leaf.kind == leaf_kinds.ENCODED:
            raise _only_for_tensorflow(f"tensor of {leaf.dtype}" if kind == "tensor" else f"{kind} tensor of no rank")
        return leaf


@functools.lru_cache(maxsize=16)
def _form_of_text(element_spec: str) -> Form:
    """Restores a pickled `Form`. The pickles of release 2 name this function, so it must not move."""
    return Form(json.loads(element_spec))


def _only_for_tensorflow(what: str) -> SerializationError:
    return SerializationError(
        f"The elements hold a value that only TensorFlow can read ({what}). "
        "Map it to dense, ragged or sparse tensors before writing the dataset."
    )
