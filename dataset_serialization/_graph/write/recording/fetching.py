"""Makes one pass over a dataset, and gives its elements as tables of a few megabytes.

Fetching an element in Python costs far more than a small element does. So there are three faster ways:

- Tensors of one shape go through a `batch`.
- With strings, a batch could take any amount of memory. So each element takes one slot of the batch, and one more for
every `SLOT_BYTES` of its strings. Those further slots hold fillers, which are dropped afterwards.
- Any other small elements go through `Loop`, which gathers a run of them with ops.

Large, slow or few elements are fetched one by one.
"""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir import arrays
from dataset_serialization._graph.write.recording import plain_rows
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows import strings
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.table import SHAPE, Column, Nested, Stacked, Table, Varying
from dataset_serialization._rows.writing import TableWriter
from dataset_serialization._tensorflow import runtime, tensors, variants

Count = Callable[[int, int], None]  # Is told of the elements and the bytes of nested datasets as they come.

TABLE_BYTES = 2**22
STRING_BYTES = 24  # What TensorFlow takes for a string besides its characters.
_MOST_ROWS = 4096
_MOST_LOOPED = 256  # Each turn of the loop copies the list of the elements before it.
_MOST_SLOTTED_BYTES = 2 * TABLE_BYTES  # Few strings fill their slots.
_TABLE_SECONDS = 0.2  # Python sees Ctrl-C only between two tables.
_FETCHED_SINGLY = 200  # So many take less time than tracing the loop.
_LARGE_BYTES = 2**18  # Beside such an element, Python's work does not count.


def tables(
    variant: tf.Tensor, leaves: Sequence[Leaf], may_batch: bool = False, count: Count = lambda elements, size: None
) -> Iterator[Table]:
    """Yields the elements. A table may share memory with the dataset, so copy it before asking for the next.

    Args:
        variant: the dataset.
        leaves: from `arrays.leaves_of`.
        may_batch: whether a `batch` may follow the dataset, which is fastest. That holds on to arrays that Python
            stages may reuse, and lets tf.data run random ops in another order.
        count: may raise, to end a nested dataset that is too large.
    """
    flat = list(map(arrays.flat_spec, leaves))
    if may_batch and all(leaf.is_fixed for leaf in leaves):
        size = sum(spec.shape.num_elements() * _value_bytes(spec.dtype) for spec in flat)
        has_strings = any(spec.dtype == tf.string for spec in flat)
        if size < _LARGE_BYTES and not has_strings:
            return _batches(variant, flat, min(TABLE_BYTES // max(size, 1), _MOST_ROWS))
        if size < _LARGE_BYTES and _can_add_fillers(flat) and not 0 <= variants.cardinality(variant) <= _FETCHED_SINGLY:
            return _batches_with_strings(variant, flat, _MOST_SLOTTED_BYTES // (size + SLOT_BYTES))
    return _pulled(variants.new_iterator(variant, flat), tuple(leaves), count)


def _value_bytes(dtype: tf.DType) -> int:
    return STRING_BYTES if dtype == tf.string else dtype.size


def _batches(variant: tf.Tensor, flat: list[tf.TensorSpec], size: int) -> Iterator[Table]:
    """Yields the elements in tables of `size`, through a `batch`."""
    stacked = variants.batched(flat)
    declared = variants.structure(stacked)
    batches = tf.raw_ops.BatchDatasetV2(input_dataset=variant, batch_size=size, drop_remainder=False, **declared)
    for batch in variants.elements(
        tf.raw_ops.PrefetchDataset(input_dataset=batches, buffer_size=1, **declared), stacked
    ):
        yield Table.of_arrays(list(map(arrays.to_array, batch)))


def _batches_with_strings(variant: tf.Tensor, flat: list[tf.TensorSpec], slots: int) -> Iterator[Table]:
    """Yields the elements in tables of at most `slots`, and of fewer where their strings are long."""
    filled = _with_fillers(variant, flat, slots)
    for slotted in _batches(filled, [*flat, IS_ELEMENT], slots):
        is_element: Any = slotted.columns[-1]
        table = Table(slotted.count, slotted.columns[:-1])
        yield table if is_element.values.all() else table[np.flatnonzero(is_element.values)]


def table_of_one(leaves: Sequence[Leaf], flat: Sequence[tf.Tensor], count: Count) -> Table:
    """Returns a table of one element, given its flat tensors."""
    found: list[Column] = []
    for leaf, tensor in zip(leaves, flat, strict=True):
        if leaf.kind == leaf_kinds.DATASET:
            found.append(_nested(leaf, tensor, count))
        else:
            found += map(plain_rows.column_of_one, plain_rows.parts_of(leaf, tensor))
    return Table(1, found)


def _nested(leaf: Leaf, variant: tf.Tensor, count: Count) -> Nested:
    """Returns a column whose one row holds all the elements of a nested dataset."""
    if variants.cardinality(variant) == tf.data.INFINITE_CARDINALITY:
        raise SerializationError("A nested dataset that has to be recorded never ends. Bound it with take().")
    writer, size = TableWriter(leaf.parts), 0
    for table in tables(variant, leaf.parts, count=count):
        count(table.count, table.nbytes)
        size += table.nbytes
        writer.append(table)
    count(0, -size)  # The caller counts the bytes of the whole element.
    return Nested(writer.finish(), np.array([0, writer.count], np.int64))


def _pulled(iterator: tf.Tensor, leaves: tuple[Leaf, ...], count: Count) -> Iterator[Table]:
    """Yields large or slow elements one by one, and runs of others through a `Loop`."""
    declared = variants.structure(list(map(arrays.flat_spec, leaves)))
    can_loop = all(leaf.kind not in (leaf_kinds.DATASET, leaf_kinds.ENCODED) for leaf in leaves)
    fetched, rows, loop = 0, 1, None
    while True:
        started = time.monotonic()
        if rows == 1:
            try:
                table = table_of_one(leaves, tf.raw_ops.IteratorGetNext(iterator=iterator, **declared), count)
            except tf.errors.OutOfRangeError:
                return
            has_ended = False
        else:
            loop = loop or Loop(iterator, leaves)
            table, has_ended = loop.fetch(rows)
        seconds = time.monotonic() - started
        if table.count:
            yield table
        if has_ended:
            return
        fetched += table.count
        if can_loop and fetched >= _FETCHED_SINGLY:
            is_large = table.nbytes > table.count * _LARGE_BYTES
            in_time = int(table.count * _TABLE_SECONDS / max(seconds, 1e-6))
            rows = 1 if is_large else max(1, min(4 * table.count, in_time, _MOST_LOOPED))


_HANDLE = tf.TensorSpec([], tf.resource)


class Loop:
    """A loop of ops that takes a run of elements from an iterator, whatever their shapes.

    The loop is the function of a `map`, which runs in the thread that asks for its next element. Called as a function,
    it would wait on a thread of TensorFlow's pool, which the dataset's own stages need. A few writers at once would
    then deadlock.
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
    """Returns the vectors in a list end to end, and the offsets at which they start."""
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
    """Returns the dtype in which a field goes through a list. Quantized types lack kernels, and go as bytes."""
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
    """Returns the function that fetches one run, which ends after `most` elements or `TABLE_BYTES`.

    It gives the count, whether the pass has ended, and a list of vectors for each field and each varying shape.
    """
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
        parts = [part for leaf, tensor in zip(leaves, flat, strict=True) for part in plain_rows.parts_of(leaf, tensor)]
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
    """Returns, as a tensor, the memory that a tensor takes."""
    count = tf.size(tensor, out_type=tf.int64)
    if tensor.dtype in tensors.RAW_DTYPES:
        return count * tensor.dtype.size
    return count * STRING_BYTES + tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64))


SLOT_BYTES = 2**16
IS_ELEMENT = tf.TensorSpec([], tf.bool)
_MOST_PADDED_RANK = 8


def _can_add_fillers(flat: Sequence[tf.TensorSpec]) -> bool:
    """Whether fillers can be added. `Pad` lacks some kernels, and for `unbatch` see `row_sources.unbatched`."""
    can_pad = all(len(spec.shape) < _MOST_PADDED_RANK and spec.dtype not in (tf.qint16, tf.quint16) for spec in flat)
    return can_pad and variants.are_never_empty(flat)


def _with_fillers(variant: tf.Tensor, flat: Sequence[tf.TensorSpec], slots: int) -> tf.Tensor:
    """Returns the elements and their fillers, each with one more tensor that tells which it is."""
    return runtime.call(_traced_fillers(tuple(flat), slots), variant)


@functools.lru_cache(maxsize=64)
def _traced_fillers(flat: tuple[tf.TensorSpec, ...], slots: int) -> Any:
    """Returns a function from a dataset to the dataset that `_with_fillers` describes."""

    def spread(*tensors: tf.Tensor) -> list[tf.Tensor]:
        tf.timestamp()  # tf.data leaves a stateful function in sequence, and threads would cost more than this one.
        sizes = [_slots_filled(tensor) for tensor in tensors if tensor.dtype == tf.string]
        count = tf.minimum(functools.reduce(tf.add, sizes), slots - 1)
        ranks = {len(spec.shape) for spec in (*flat, IS_ELEMENT)}
        paddings = {rank: count * [[0, 1], *[[0, 0]] * rank] for rank in ranks}
        runs = [*(tf.expand_dims(tensor, 0) for tensor in tensors), tf.constant([True])]
        return [tf.raw_ops.Pad(input=run, paddings=paddings[len(run.shape) - 1]) for run in runs]

    function = tf.function(spread, autograph=False).get_concrete_function(*flat)

    def build(variant: tf.Tensor) -> tf.Tensor:
        runs = tf.raw_ops.MapDataset(
            input_dataset=variant,
            other_arguments=[],
            f=function,
            use_inter_op_parallelism=False,
            preserve_cardinality=True,
            **variants.structure(variants.batched([*flat, IS_ELEMENT])),
        )
        return tf.raw_ops.UnbatchDataset(input_dataset=runs, **variants.structure([*flat, IS_ELEMENT]))

    return tf.function(build, autograph=False).get_concrete_function(tf.TensorSpec([], tf.variant))


def _slots_filled(strings: tf.Tensor) -> tf.Tensor:
    """Returns how many further slots the strings of one tensor take."""
    lengths = tf.strings.length(strings)
    if not strings.shape.rank:
        return lengths // SLOT_BYTES
    return tf.cast(tf.reduce_sum(tf.cast(lengths, tf.int64)) // SLOT_BYTES, tf.int32)
