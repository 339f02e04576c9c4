"""Carries what a dataset's Python object holds besides its stages: public attributes, and a last batch size."""

from typing import NamedTuple

import tensorflow as tf

from dataset_serialization._container import notes
from dataset_serialization._errors import CorruptDataError, warn
from dataset_serialization._options import WriterOptions
from dataset_serialization._tensorflow import datasets

_SIZE_BYTES = 8


class Traits(NamedTuple):
    """The traits of one dataset.

    Attributes:
        attributes: as `notes.to_bytes` returns them.
        batch_size: what the object's `_batch_size` holds, or 0.
    """

    attributes: bytes = b""
    batch_size: int = 0

    @classmethod
    def of(cls, dataset: tf.data.Dataset, options: WriterOptions) -> "Traits":
        return cls(_encoded_attributes(dataset) if options.attributes else b"", datasets.batch_size_of(dataset))

    def packed(self) -> bytes:
        """Returns both as one run of bytes, for a store. It is empty if there is neither."""
        return self.batch_size.to_bytes(_SIZE_BYTES, "little") + self.attributes if any(self) else b""

    @classmethod
    def unpacked(cls, data: bytes | memoryview) -> "Traits":
        """Returns the traits that `packed` stored."""
        return cls(bytes(data[_SIZE_BYTES:]), int.from_bytes(data[:_SIZE_BYTES], "little"))

    def decoded(self) -> dict[str, object]:
        """Returns the attributes by name, after checking that none of them is private."""
        attributes = notes.decode(self.attributes, "the dataset's attributes")
        if not all(map(_is_public, attributes)) or not 0 <= self.batch_size < 2**63:
            raise CorruptDataError("The dataset's attributes hold a private name, or its batch size is not valid.")
        return attributes

    def give_to(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Sets the traits on a dataset, and returns it."""
        for name, value in self.decoded().items() if any(self) else ():
            if hasattr(type(dataset), name):
                warn(f"The attribute {name!r} is left out, as it would hide the method of that name.")
            else:
                vars(dataset)[name] = value
        if self.batch_size:
            datasets.set_batch_size(dataset, self.batch_size)
        return dataset


NO_TRAITS = Traits()


def copied(source: tf.data.Dataset, target: tf.data.Dataset) -> tf.data.Dataset:
    """Gives `target`, which has the same elements, what `Traits.of` looks for in `source`."""
    vars(target).update({name: value for name, value in vars(source).items() if _is_public(name)})
    return Traits(batch_size=datasets.batch_size_of(source)).give_to(target)


def _is_public(name: str) -> bool:
    return not name.startswith("_")


def _encoded_attributes(dataset: tf.data.Dataset) -> bytes:
    """Returns a dataset's public attributes as JSON. One that is not plain data is left out, with a warning."""
    nodes = {}
    for name in sorted(filter(_is_public, list(vars(dataset)))):
        try:
            if hasattr(datasets.Dataset, name):
                raise TypeError(f"{name} would hide the method of that name")
            nodes[name] = notes.node_of(vars(dataset)[name], name)
        except TypeError as error:
            warn(f"The attribute {name!r} stays behind: {error}. Pass attributes=False to leave all behind in silence.")
    return notes.to_bytes(nodes)
