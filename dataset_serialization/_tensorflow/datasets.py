"""Reads and sets what TensorFlow keeps private about dataset objects."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, debug_mode

from dataset_serialization import _misuse
from dataset_serialization._tensorflow import protos, specs

# Not `tf.data.Dataset`, which is the V1 subclass where TensorFlow 2 behaviour is off.
Dataset = dataset_ops.DatasetV2

_debug_mode_lock = threading.RLock()


def is_dataset(value: Any) -> bool:
    return Dataset in type(value).__mro__  # isinstance is slow for an abstract class.


def check_is_dataset(value: Any) -> None:
    if not isinstance(value, Dataset):
        raise _misuse.wrong_type("Expected a tf.data.Dataset", value)


def keeps_spec(dataset: tf.data.Dataset) -> bool:
    """Whether the dataset's `element_spec` is simply that of its input."""
    return type(dataset).element_spec is dataset_ops.UnaryUnchangedStructureDataset.element_spec


def variant_of(dataset: tf.data.Dataset) -> tf.Tensor:
    """Returns the tensor that stands for a dataset in TensorFlow's runtime."""
    return dataset._variant_tensor


def batch_size_of(dataset: tf.data.Dataset) -> int:
    """Returns what a `batch` stage keeps, where MLflow and others look for it; 0 if it is not there or not known."""
    if (size := getattr(dataset, "_batch_size", None)) is None:
        return 0
    size = tf.get_static_value(size) if tf.is_tensor(size) else size
    is_number = isinstance(size, (int, np.integer)) or (isinstance(size, np.ndarray) and size.ndim == 0)
    number = int(size) if is_number else 0
    return number if 0 < number < 2**63 else 0


def set_batch_size(dataset: tf.data.Dataset, size: int) -> None:
    """Makes a dataset show a batch size where `batch_size_of` looks for it."""
    with tf.init_scope():
        dataset._batch_size = tf.constant(size, tf.int64)


class VariantDataset(dataset_ops.DatasetV2):
    """A dataset around a variant tensor. It adds no stage."""

    def __init__(self, variant: tf.Tensor, element_spec: Any, source: tf.data.Dataset | None = None) -> None:
        self._element_spec = element_spec
        self._source = source
        super().__init__(variant)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [] if self._source is None else [self._source]

    @property
    def element_spec(self) -> Any:
        return self._element_spec


def with_spec(dataset: tf.data.Dataset, element_spec: Any) -> tf.data.Dataset:
    """Returns the same flat tensors under another spec."""
    if overrides_iteration(dataset):
        flat = tuple(specs.flat_tensor_specs(dataset.element_spec))
        source = dataset
        dataset = Dataset.from_generator(
            lambda: (tuple(specs.to_tensor_list(source.element_spec, element)) for element in source),
            output_signature=flat,
        )
    return VariantDataset(variant_of(dataset), element_spec, dataset)


def as_v1(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns a dataset that `tf.compat.v1` code can make its iterators from."""
    return dataset_ops.DatasetV1Adapter(dataset)


def overrides_iteration(dataset: tf.data.Dataset) -> bool:
    """Whether the dataset's class has an `__iter__` of its own, so that its graph may give other elements."""
    while type(dataset).__iter__ is dataset_ops.DatasetV1Adapter.__iter__:
        dataset = dataset._dataset
    return type(dataset).__iter__ is not Dataset.__iter__ and not isinstance(dataset, VariantDataset)


def set_graph_options(dataset: tf.data.Dataset, serialized: bytes) -> None:
    """Sets what `options()` returns in a graph, where it cannot ask the variant."""
    dataset._options_attr = tf.data.Options()
    dataset._options_attr._from_proto(protos.DatasetOptions.FromString(serialized))
    dataset._options_attr._set_mutable(False)


class _OnInOtherThreads:
    """A flag that is false in the thread that made it, and true in all others."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() != self._thread


@contextlib.contextmanager
def without_debug_mode() -> Iterator[None]:
    """Keeps debug mode from turning the package's own functions into Python callbacks, in this thread alone."""
    if not debug_mode.DEBUG_MODE:
        yield
        return
    with _debug_mode_lock:
        before, debug_mode.DEBUG_MODE = debug_mode.DEBUG_MODE, _OnInOtherThreads()
        try:
            yield
        finally:
            debug_mode.DEBUG_MODE = before
