"""Asks about, iterates over and sets options on a dataset that is only a variant tensor.

`IteratorState` reads the saved state of an iterator, the one place that shows a stage's seeds, epoch and cache.
"""

import bisect
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._tensorflow import protos, tensors, variants


def cardinality(variant: tf.Tensor) -> int:
    return int(tf.raw_ops.DatasetCardinality(input_dataset=variant))


def batch_size(variant: tf.Tensor) -> int:
    """Returns the size of the last `batch`, or -1 if a later stage hides it."""
    try:
        return int(tf.raw_ops.ComputeBatchSize(input_dataset=variant))
    except tf.errors.OpError:  # Some stage has no graph.
        return -1


def structure(flat: Sequence[tf.TensorSpec]) -> dict[str, list[Any]]:
    """Returns the attributes with which a dataset's op declares these tensors."""
    return {"output_types": [spec.dtype for spec in flat], "output_shapes": [spec.shape for spec in flat]}


def batched(flat: Sequence[tf.TensorSpec]) -> list[tf.TensorSpec]:
    """Returns the specs of a batch of such tensors, of any length."""
    return [tf.TensorSpec(tf.TensorShape([None]).concatenate(spec.shape), spec.dtype) for spec in flat]


def are_never_empty(flat: Sequence[tf.TensorSpec]) -> bool:
    """Whether each tensor is sure to hold a value."""
    return all(spec.dtype == tf.variant or spec.shape.num_elements() for spec in flat)


def with_options(variant: tf.Tensor, options: protos.DatasetOptions) -> tf.Tensor:
    """Returns the dataset with these options on top of its own."""
    # The op does not use its declared structure.
    declared = structure([tf.TensorSpec([], tf.int64)])
    return tf.raw_ops.OptionsDataset(input_dataset=variant, serialized_options=options.SerializeToString(), **declared)


def without_lookahead(variant: tf.Tensor) -> tf.Tensor:
    """Returns the dataset with options that keep tf.data from adding stages which run ahead of the consumer."""
    options = unoptimized()
    # TensorFlow 2.14 has it among the optimizations.
    (options if hasattr(options, "warm_start") else options.optimization_options).warm_start = False
    return with_options(variant, options)


def for_one_pass(variant: tf.Tensor, tunes: bool) -> tf.Tensor:
    """Leaves out the last `prefetch` that tf.data would add and keep enlarging, and without `tunes` its tuner too.

    Freeing an iterator can wait for the tuner's next turn, which may be as far off as the pass was long.
    """
    options = protos.DatasetOptions()
    options.optimization_options.inject_prefetch = False
    if not tunes:
        options.autotune_options.enabled = False
    return with_options(variant, options)


def unoptimized() -> protos.DatasetOptions:
    """Returns the options under which an iterator starts soonest."""
    options = protos.DatasetOptions()
    options.autotune_options.enabled = False
    options.optimization_options.apply_default_optimizations = False
    options.optimization_options.inject_prefetch = False
    return options


def new_iterator(variant: tf.Tensor, flat: Sequence[tf.TensorSpec]) -> tf.Tensor:
    """Starts a pass over a dataset, and returns the handle of its iterator."""
    iterator = tf.raw_ops.AnonymousIteratorV3(**structure(flat))
    tf.raw_ops.MakeIterator(dataset=variant, iterator=iterator)
    return iterator


def elements(variant: tf.Tensor, flat: Sequence[tf.TensorSpec]) -> Iterator[list[tf.Tensor]]:
    """Yields each element as its flat tensors."""
    iterator, declared = new_iterator(variant, flat), structure(flat)
    while True:
        try:
            yield tf.raw_ops.IteratorGetNext(iterator=iterator, **declared)
        except tf.errors.OutOfRangeError:
            return


def starts_warm(variant: tf.Tensor) -> bool:
    """Whether a new iterator computes elements before any is asked for."""
    options = protos.DatasetOptions.FromString(tf.raw_ops.GetOptions(input_dataset=variant).numpy())
    return (options if hasattr(options, "warm_start") else options.optimization_options).warm_start


Seeds = tuple[int, int]

_IGNORE_EXTERNAL_STATE = 1
_EPOCH = "epoch_num_random_samples"
_MEMORY_CACHE = "MemoryCache"
_SHUFFLE_BUFFER = re.compile(r"Shuffle(AndRepeat)?:+buffer$")
_FORK = re.compile(r"::(?:Zip|Concatenate|DirectedInterleave)(?:\[(\d+)\])?(?=::)")


@dataclasses.dataclass
class _Entry:
    """The state of one stage's iterator.

    Attributes:
        prefix: the stages from the last to this one, such as `Iterator::Root::Zip[1]::Random`.
        keys: the names of its values.
    """

    position: int
    prefix: str
    keys: list[str]
    proto: protos.VariantTensorDataProto

    def values(self) -> list[tf.Tensor]:
        """Returns the tensors of the entry, in the order of its keys."""
        compressed = self.proto.tensors[0]
        components = protos.CompressedElement.FromString(compressed.variant_val[0].metadata).component_metadata
        return tf.raw_ops.UncompressElement(
            compressed=tensors.from_proto(compressed),
            output_types=[component.dtype for component in components],
            output_shapes=[None] * len(components),
        )

    def number(self, key: str) -> int:
        return int(self.values()[self.keys.index(key)])

    def seeds(self) -> Seeds:
        return self.number("seed"), self.number("seed2")

    def with_number(self, key: str, number: int) -> tf.Tensor:
        """Returns the entry as a part of a state, with another number under `key`."""
        values = self.values()
        values[self.keys.index(key)] = tf.constant(number, tf.int64)
        changed = protos.TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=[self.proto])
        compressed = changed.variant_val[0].tensors[0].variant_val[0]
        compressed.CopyFrom(_variant_message(tf.raw_ops.CompressElement(components=values)))
        return tensors.from_proto(changed)


def _variant_message(scalar: tf.Tensor) -> protos.VariantTensorDataProto:
    return protos.VariantTensorDataProto.FromString(tensors.message_in(scalar))


class IteratorState:
    """The state of a new iterator. Making one starts a new epoch of each reshuffle that it reaches.

    TensorFlow takes about 10 microseconds for each slot of a shuffle's buffer, and copies a filled cache.
    """

    def __init__(self, variant: tf.Tensor, flat: Sequence[tf.TensorSpec]) -> None:
        self._iterator = variants.new_iterator(variant, flat)
        self._state = tf.raw_ops.SerializeIterator(
            resource_handle=self._iterator, external_state_policy=_IGNORE_EXTERNAL_STATE
        )

    def _entry(self, position: int) -> _Entry:
        proto = _variant_message(tf.gather(self._state, position))
        prefix, *keys = proto.metadata.decode().split("@@")
        # Some stages repeat their prefix in each key.
        return _Entry(position, prefix, [key.rpartition(":")[2] for key in keys], proto)

    def _entries(self) -> Iterator[_Entry]:
        """Yields the entry of each stage, and skips those of buffered elements.

        TensorFlow sorts the entries by prefix, so those of one buffer are in one run.
        """
        position, size = 0, len(self._state)
        while position < size:
            entry = self._entry(position)
            stem, _, number = entry.prefix.rpartition("::")
            if number.isdigit():
                after_digits = f"{stem}:::"
                position = bisect.bisect(range(size), after_digits, position, key=lambda at: self._entry(at).prefix)
            else:
                yield entry
                position += 1

    def first_seeds(self) -> Seeds:
        """Returns the seeds of the last stage that has any."""
        return next(entry.seeds() for entry in self._entries() if "seed" in entry.keys)

    def seeds_of_random_sources(self) -> list[Seeds]:
        """Returns the seeds of each `Dataset.random` that the iterator has opened, from left to right."""
        entries = [entry for entry in self._entries() if "seed" in entry.keys and entry.prefix.endswith("Random")]
        return [entry.seeds() for entry in sorted(entries, key=_branch)]

    def is_filled_cache(self) -> bool:
        """Whether the last stage, which is a cache in memory, holds a whole pass."""
        # An empty cache may have no entry, and the first one is then its input's.
        first = next((entry for entry in self._entries() if _MEMORY_CACHE in entry.prefix), None)
        return first is not None and "cache_completed" in first.keys and first.prefix.count(_MEMORY_CACHE) == 1

    def take_back_epochs(self, second: "IteratorState") -> None:
        """Undoes the epochs that this iterator and the next one began. Their difference is the size of one."""
        entries, changes = list(self._entries()), {}
        later = {entry.prefix: entry.number(_EPOCH) for entry in second._entries() if _EPOCH in entry.keys}
        kept = np.ones(len(self._state), bool)
        for entry, end in zip(entries, [*(entry.position for entry in entries[1:]), len(kept)], strict=True):
            if _EPOCH in entry.keys:
                changes[entry.position] = entry.with_number(_EPOCH, 2 * entry.number(_EPOCH) - later[entry.prefix])
            elif _SHUFFLE_BUFFER.search(entry.prefix) and "num_elements" in entry.keys:
                # The slots are empty, and restoring them takes as long as saving them did.
                changes[entry.position] = entry.with_number("num_elements", 0)
                kept[entry.position + 1 : end] = False
        positions = np.flatnonzero(kept)
        state = tf.unstack(tf.gather(self._state, positions))
        restored = [changes.get(position, entry) for position, entry in zip(positions.tolist(), state, strict=True)]
        tf.raw_ops.DeserializeIterator(resource_handle=self._iterator, serialized=tf.stack(restored))


def _branch(entry: _Entry) -> list[int]:
    """Returns which input leads to the entry at each fork. A selector has no number, and comes first."""
    return [int(number or -1) for number in _FORK.findall(entry.prefix)]
