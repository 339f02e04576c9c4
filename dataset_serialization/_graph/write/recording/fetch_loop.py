"""A loop of ops that takes a run of elements from an iterator.

`batch` cannot do this: it takes only tensors of one shape, and counts elements where memory is in bytes.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._graph.ir import arrays
from dataset_serialization._graph.write.recording import columns
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows import strings
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.table import SHAPE, Column, Stacked, Table, Varying
from dataset_serialization._tensorflow import runtime, tensors, variants

TABLE_BYTES = 2**22
STRING_BYTES = 24  # What TensorFlow takes for a string besides its characters.
_HANDLE = tf.TensorSpec([], tf.resource)


class Loop:
    """The loop is the function of a `map`, which runs in the thread that asks for its next element.

    Called as a function, it would wait on a thread of TensorFlow's pool, which the dataset's own stages need. A few
    writers at once would then deadlock.
    """

    def __init__(self, iterator: tf.Tensor, leaves: tuple[Leaf, ...]) -> None:
        self._leaves = leaves
        self._most = tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name=runtime.ANONYMOUS_NAME)
        build, flat = _traced(leaves)
        self._runs = variants.elements(runtime.call(build, iterator, self._most), flat)

    def fetch(self, rows: int) -> tuple[Table, bool]:
        """Returns at most `rows` elements, and whether the pass has ended."""
        tf.raw_ops.AssignVariableOp(resource=self._most, value=rows)
        count, has_ended, *results = next(self._runs)
        if not (count := int(count)):
            return Table(0, []), True
        outputs = iter(results)
        found: list[Column] = []
        for field in leaf_kinds.fields(self._leaves):
            values, offsets = _vectors(next(outputs), field)
            if field.is_fixed:
                found.append(Stacked(values.reshape((count, *field.shape))))  # type: ignore[misc,arg-type]
            else:
                shapes = Varying(*_vectors(next(outputs), SHAPE)) if field.shape != (None,) else None
                found.append(Varying(values, offsets, shapes))
        return Table(count, found), bool(has_ended)


def _vectors(tensor_list: tf.Tensor, field: Leaf) -> tuple[strings.Array, np.ndarray]:
    values, lengths = tf.raw_ops.TensorListConcatV2(
        input_handle=tensor_list,
        element_shape=[-1],
        leading_dims=np.zeros(0, np.int64),
        element_dtype=_carried_dtype(field),
    )
    array: Any = arrays.to_array(values)
    offsets = strings.offsets_of(np.asarray(lengths))
    if _carried_dtype(field) == field.dtype:
        return array, offsets
    array = array.view(leaf_kinds.numpy_dtype(field.dtype))
    return array, offsets // array.itemsize


def _carried_dtype(field: Leaf) -> str:
    """The ops on lists lack kernels for quantized types, which go as their bytes."""
    return "uint8" if field.dtype.startswith("q") else field.dtype


@functools.lru_cache(maxsize=64)
def _traced(leaves: tuple[Leaf, ...]) -> tuple[Any, list[tf.TensorSpec]]:
    """Returns a function from an iterator and the variable to a dataset of runs, and that dataset's tensors."""
    function = _loop(leaves)
    flat = [tf.TensorSpec([], output.dtype) for output in function.outputs]

    def build(iterator: tf.Tensor, most: tf.Tensor) -> tf.Tensor:
        number = variants.structure([tf.TensorSpec([], tf.int64)])
        runs = tf.raw_ops.MapDataset(
            input_dataset=tf.raw_ops.RangeDataset(start=0, stop=2**62, step=1, **number),
            other_arguments=[iterator, most],
            f=function,
            use_inter_op_parallelism=False,
            preserve_cardinality=True,
            **variants.structure(flat),
        )
        return variants.without_lookahead(runs)

    return tf.function(build, autograph=False).get_concrete_function(_HANDLE, _HANDLE), flat


def _loop(leaves: tuple[Leaf, ...]) -> Any:
    declared = variants.structure(list(map(arrays.flat_spec, leaves)))
    fields = leaf_kinds.fields(leaves)
    has_shapes = [not field.is_fixed and field.shape != (None,) for field in fields]
    dtypes = [
        dtype
        for field, shaped in zip(fields, has_shapes, strict=True)
        for dtype in [_carried_dtype(field), *["int64"] * shaped]
    ]

    def add(element: tf.Tensor, size: tf.Tensor, lists: list[tf.Tensor]) -> list[tf.Tensor]:
        flat = tf.raw_ops.OptionalGetValue(optional=element, **declared)
        parts = [part for leaf, tensor in zip(leaves, flat, strict=True) for part in columns.parts_of(leaf, tensor)]
        vectors = []
        for field, part, shaped in zip(fields, parts, has_shapes, strict=True):
            size += _byte_size(part)
            carried = part if _carried_dtype(field) == field.dtype else tf.bitcast(part, tf.uint8)
            vector = tf.reshape(carried, [-1])
            # A generator may write its next element into the same array.
            vectors.append(vector if part.dtype == tf.string else tf.raw_ops.DeepCopy(x=vector))
            vectors += [tf.shape(part, tf.int64)] * shaped
        pushed = [tf.raw_ops.TensorListPushBack(input_handle=h, tensor=v) for h, v in zip(lists, vectors, strict=True)]
        return [size, *pushed]

    def fetch(run: tf.Tensor, iterator: tf.Tensor, variable: tf.Tensor) -> list[tf.Tensor]:
        most = tf.raw_ops.ReadVariableOp(resource=variable, dtype=tf.int32)

        def goes_on(count: tf.Tensor, has_ended: tf.Tensor, size: tf.Tensor, *lists: tf.Tensor) -> tf.Tensor:
            return ~has_ended & (count < most) & (size < TABLE_BYTES)

        def step(count: tf.Tensor, has_ended: tf.Tensor, size: tf.Tensor, *lists: tf.Tensor) -> list[tf.Tensor]:
            element = tf.raw_ops.IteratorGetNextAsOptional(iterator=iterator, **declared)
            found = tf.raw_ops.OptionalHasValue(optional=element)
            # A loop of at most one turn, since `tf.cond` would hand its branch to another thread.
            _, *state = tf.while_loop(
                lambda is_due, *_: is_due,
                lambda _, size, *lists: [False, *add(element, size, list(lists))],
                [found, size, *lists],
                parallel_iterations=1,
            )
            return [count + tf.cast(found, tf.int32), ~found, *state]

        empty = [tf.raw_ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=t) for t in dtypes]
        start = [tf.constant(0), tf.constant(False), tf.constant(0, tf.int64), *empty]
        count, has_ended, _, *lists = tf.while_loop(goes_on, step, start, parallel_iterations=1)
        return [count, has_ended, *lists]

    signature = tf.TensorSpec([], tf.int64), _HANDLE, _HANDLE
    # Under this executor TensorFlow keeps the loop as one op, which can run in one thread.
    with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        return tf.function(fetch, autograph=False).get_concrete_function(*signature)


def _byte_size(tensor: tf.Tensor) -> tf.Tensor:
    count = tf.size(tensor, out_type=tf.int64)
    if tensor.dtype in tensors.RAW_DTYPES:
        return count * tensor.dtype.size
    return count * STRING_BYTES + tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64))
