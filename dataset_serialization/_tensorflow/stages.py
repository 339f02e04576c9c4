"""Reads the op call behind each of tf.data's stage classes from the attributes that the stage keeps.

`DatasetToGraphV2` copies every tensor, writes a shared input once for each use, and loses the identity of tables and
variables. Reading the stages avoids all three. `_graph/write/capture/checking.py` checks what is read here.

To add a class, give it a reader in `READERS` and a small example in `EXAMPLES`, on which the reader is tried against
TensorFlow's own graph. The arguments of one example all differ, so that a reader which mixes two up is found out.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import structured_function

from dataset_serialization._tensorflow import datasets, runtime, specs

NEW_SEED_GENERATOR = "DummySeedGenerator"
NEW_MEMORY_CACHE = "DummyMemoryCache"


@dataclasses.dataclass
class Call:
    """One op call.

    Attributes:
        op: the op's name.
        inputs: for each input of the op a dataset, a tensor, a list of those, or the name of an op with no inputs.
        attrs: the attributes that the inputs and the element spec do not imply.
        forgotten: attributes that the stage does not keep, with values that give the same elements in any case.
        could_have_changed: whether the stage keeps an object of its caller's, such as a dict, that is not constant.
    """

    op: str
    inputs: list[Any]
    attrs: dict[str, Any] = dataclasses.field(default_factory=dict)
    forgotten: dict[str, Any] = dataclasses.field(default_factory=dict)
    could_have_changed: bool = False


def is_function(value: Any) -> bool:
    return isinstance(value, structured_function.StructuredFunctionWrapper)


def _kept(op: str, *inputs: str, forgotten: dict[str, Any] | None = None, **attrs: Any) -> Callable[[Any], Call]:
    """Returns a reader for a stage that keeps each input and attribute `x` of its op as `self._x`.

    A function as an input stands for the tensors that it captured.
    """

    def read(stage: Any) -> Call:
        state = vars(stage)
        values: list[Any] = [name if name[0].isupper() else state[f"_{name}"] for name in inputs]
        # An attribute that this TensorFlow's op lacks is not on its stage either.
        present = {key: name for key, name in attrs.items() if key in _attr_names(op)}
        return Call(
            op,
            [value.function.captured_inputs if is_function(value) else value for value in values],
            {key: state[f"_{name}"] if isinstance(name, str) else name for key, name in present.items()},
            forgotten or {},
        )

    return read


def _int64(value: Any) -> tf.Tensor:
    return tf.convert_to_tensor(value, tf.int64)


def _padded_batch(stage: Any) -> Call:
    shapes = [_int64(shape) for shape in specs.flatten(stage._padded_shapes)]
    padding = specs.flatten(stage._padding_values)
    return Call(
        "PaddedBatchDatasetV2", [stage._input_dataset, stage._batch_size, shapes, padding, stage._drop_remainder]
    )


def _sparse_batch(stage: Any) -> Call:
    row_shape = stage._row_shape
    if not tf.is_tensor(row_shape):
        row_shape = [-1 if size is None else size for size in row_shape]
    inputs = [stage._input_dataset, _int64(stage._batch_size), _int64(row_shape)]
    is_constant = _is_constant((stage._batch_size, stage._row_shape))
    return Call("DenseToSparseBatchDataset", inputs, could_have_changed=not is_constant)


def _zip(stage: Any) -> Call:
    inputs = specs.flatten(stage._datasets)
    if not inputs or not all(map(datasets.is_dataset, inputs)):
        raise TypeError("the caller's container no longer holds datasets")
    return Call("ZipDataset", [inputs], could_have_changed=not _is_constant(stage._datasets))


def _is_constant(value: Any) -> bool:
    """Whether an argument cannot have been changed since the stage was built, as a list or a dict can."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return (
        value is None or datasets.is_dataset(value) or isinstance(value, (int, np.integer, tf.Tensor, tf.TensorShape))
    )


def _sparse_slices(stage: Any) -> Call:
    sparse = stage._sparse_tensor
    return Call("SparseTensorSliceDataset", [sparse.indices, sparse.values, sparse.dense_shape])


def _scan(stage: Any) -> Call:
    state = specs.to_tensor_list(stage._state_structure, stage._initial_state)
    inputs = [stage._input_dataset, state, stage._scan_func.function.captured_inputs]
    return Call("ScanDataset", inputs, {"f": stage._scan_func, "preserve_cardinality": True})


def _random(stage: Any) -> Call:
    if stage._rerandomize:
        inputs = [stage._seed, stage._seed2, NEW_SEED_GENERATOR]
        return Call("RandomDatasetV2", inputs, {"rerandomize_each_iteration": True})
    return Call("RandomDataset", [stage._seed, stage._seed2])


def _options(stage: Any) -> Call:
    # The stage keeps only the options merged with those before it, which have the same effect.
    merged = tf.raw_ops.GetOptions(input_dataset=datasets.variant_of(stage)).numpy()
    return Call("OptionsDataset", [stage._input_dataset], {"serialized_options": merged})


def _snapshot(stage: Any) -> Call:
    reader, shard = stage._reader_func, stage._shard_func
    path = tf.convert_to_tensor(stage._path, tf.string)
    inputs = [stage._input_dataset, path, reader.function.captured_inputs, shard.function.captured_inputs]
    attrs = {"compression": stage._compression or "", "reader_func": reader, "shard_func": shard}
    return Call("SnapshotDatasetV2", inputs, attrs)


_IN = "input_dataset"
_MAP: dict[str, Any] = {"f": "map_func", "use_inter_op_parallelism": "use_inter_op_parallelism"}
_RESHUFFLE: dict[str, Any] = {"reshuffle_each_iteration": "reshuffle_each_iteration"}
_INTERLEAVE = (_IN, "map_func", "cycle_length", "block_length")
_BUFFERS = ("buffer_output_elements", "prefetch_input_elements")
_REDUCER = ("key_func", "init_func", "reduce_func", "finalize_func")
_WINDOWER = ("key_func", "reduce_func", "window_size_func")


def _same(*names: str) -> dict[str, Any]:
    return {name: name for name in names}


READERS: dict[str, Callable[[Any], Call]] = {
    "CacheDataset": _kept("CacheDatasetV2", _IN, "filename", NEW_MEMORY_CACHE),
    "ParallelInterleaveDataset": _kept(
        "LegacyParallelInterleaveDatasetV2", *_INTERLEAVE, *_BUFFERS, f="map_func", deterministic="deterministic"
    ),
    "_AssertCardinalityDataset": _kept("AssertCardinalityDataset", _IN, "expected_cardinality"),
    "_BatchDataset": _kept("BatchDatasetV2", _IN, "batch_size", "drop_remainder"),
    "_ConcatenateDataset": _kept("ConcatenateDataset", _IN, "dataset_to_concatenate"),
    "_DenseToSparseBatchDataset": _sparse_batch,
    "_DirectedInterleaveDataset": _kept(
        "DirectedInterleaveDataset", "selector_input", "data_inputs", **_same("stop_on_empty_dataset")
    ),
    "_FilterDataset": _kept("FilterDataset", _IN, "predicate", predicate="predicate"),
    "_FlatMapDataset": _kept("FlatMapDataset", _IN, "map_func", f="map_func"),
    "_GlobalShuffleDataset": _kept("GlobalShuffleDataset", _IN, "seed", "seed2", NEW_SEED_GENERATOR, **_RESHUFFLE),
    "_GroupByReducerDataset": _kept("GroupByReducerDataset", _IN, *_REDUCER, **_same(*_REDUCER)),
    "_GroupByWindowDataset": _kept("GroupByWindowDataset", _IN, *_WINDOWER, **_same(*_WINDOWER)),
    "_IgnoreErrorsDataset": _kept("IgnoreErrorsDataset", _IN, forgotten={"log_warning": False}),
    "_InterleaveDataset": _kept("InterleaveDataset", *_INTERLEAVE, f="map_func"),
    "_ListDataset": _kept("ListDataset", "tensors"),
    "_MapAndBatchDataset": _kept(
        "MapAndBatchDataset",
        *(_IN, "map_func", "batch_size_t", "num_parallel_calls_t", "drop_remainder_t"),
        f="map_func",
        preserve_cardinality=True,
    ),
    "_MapDataset": _kept("MapDataset", _IN, "map_func", **_MAP, **_same("preserve_cardinality", "force_synchronous")),
    "_OptionsDataset": _options,
    "_PaddedBatchDataset": _padded_batch,
    "_ParallelBatchDataset": _kept(
        "ParallelBatchDataset", _IN, "batch_size", "num_parallel_calls", "drop_remainder", **_same("deterministic")
    ),
    "_ParallelInterleaveDataset": _kept(
        "ParallelInterleaveDatasetV4",
        *(*_INTERLEAVE, *_BUFFERS, "num_parallel_calls"),
        f="map_func",
        forgotten={"deterministic": "true"},
    ),
    "_ParallelMapDataset": _kept(
        "ParallelMapDatasetV2",
        *(_IN, "map_func", "num_parallel_calls"),
        **_MAP,
        **_same("deterministic", "preserve_cardinality", "use_unbounded_threadpool"),
    ),
    "_PrefetchDataset": _kept("PrefetchDataset", _IN, "buffer_size"),
    "_RandomDataset": _random,
    "_RangeDataset": _kept("RangeDataset", "start", "stop", "step"),
    "_RebatchDataset": _kept("RebatchDatasetV2", _IN, "batch_sizes", "drop_remainder"),
    "_RepeatDataset": _kept("RepeatDataset", _IN, "count"),
    "_ScanDataset": _scan,
    "_ShardDataset": _kept("ShardDataset", _IN, "num_shards", "index"),
    "_ShuffleAndRepeatDataset": _kept("ShuffleAndRepeatDataset", _IN, "buffer_size", "seed", "seed2", "count"),
    "_ShuffleDataset": _kept("ShuffleDatasetV3", _IN, "buffer_size", "seed", "seed2", NEW_SEED_GENERATOR, **_RESHUFFLE),
    "_SkipDataset": _kept("SkipDataset", _IN, "count"),
    "_SnapshotDataset": _snapshot,
    "_SparseTensorSliceDataset": _sparse_slices,
    "_TakeDataset": _kept("TakeDataset", _IN, "count"),
    "_TakeWhileDataset": _kept("TakeWhileDataset", _IN, "predicate", predicate="predicate"),
    "_TensorDataset": _kept("TensorDataset", "tensors"),
    "_TensorSliceDataset": _kept("TensorSliceDataset", "tensors", forgotten={"is_files": False}),
    "_UnbatchDataset": _kept("UnbatchDataset", _IN),
    "_UniqueDataset": _kept("UniqueDataset", _IN),
    "_WindowDataset": _kept("WindowDataset", _IN, "size", "shift", "stride", "drop_remainder"),
    "_ZipDataset": _zip,
}

# Attributes of those ops that are either read above, or that the constructors leave alone or use as a hint.
# An op with any other attribute is from a newer TensorFlow, whose constructor may set it.
_KNOWN_ATTRS = frozenset(
    """N compression deterministic f finalize_func force_synchronous hash hash_valid init_func is_files key_func
    legacy_autotune buffer_size_min log_warning metadata output_shapes output_types parallel_copy predicate
    preserve_cardinality reader_func reader_prefix reduce_func replicate_on_split require_non_empty
    rerandomize_each_iteration reshuffle_each_iteration serialized_options shard_func slack_period
    stop_on_empty_dataset use_default_device use_inter_op_parallelism use_unbounded_threadpool window_size_func
    writer_prefix""".split()  # noqa: SIM905
)


@functools.cache
def _attr_names(op: str) -> frozenset[str]:
    return frozenset(attr.name for attr in runtime.op_def(op).attr)  # type: ignore[union-attr]


@functools.cache
def _is_understood(op: str) -> bool:
    """Whether an op has only attributes that this module knows of."""
    return all(name in _KNOWN_ATTRS or name[0] == "T" for name in _attr_names(op))


def call_of(stage: tf.data.Dataset) -> Call | None:
    """Returns the op call that made `stage`, or None if that cannot be told."""
    cls = type(stage)
    reader = READERS.get(cls.__name__) if cls.__module__.startswith("tensorflow.python.data.") else None
    if reader is None or (cls.__name__ in ("CacheDataset", "_ShuffleDataset") and not runtime.tf2_enabled()):
        return None
    try:
        call = reader(stage)
    except (AttributeError, KeyError, TypeError, ValueError):  # The stage keeps something else than it did.
        return None
    for value in call.attrs.values():
        # Such a capture is computed anew whenever it is asked for.
        call.could_have_changed |= is_function(value) and bool(value.function.graph.deferred_external_captures)
    if getattr(stage, "_name", None) and "metadata" in _attr_names(call.op):
        call.attrs["metadata"] = stage._metadata.SerializeToString()
    return call if _is_understood(call.op) else None


def wrapped_by(stage: tf.data.Dataset) -> tf.data.Dataset | None:
    """Returns the dataset whose elements `stage` passes on with no op of its own, or from another device."""
    if type(stage).__name__ == "_CopyToDeviceDataset":
        return stage._input_dataset
    variant = datasets.variant_of(stage)
    for value in vars(stage).values():
        if isinstance(value, datasets.Dataset) and value is not stage and datasets.variant_of(value) is variant:
            return value
    return None


def datasets_near(function: Any) -> Iterator[tf.data.Dataset]:
    """Yields the datasets that a stage's Python function names, which is where a captured variant comes from."""
    python = function._func
    code = getattr(python, "__code__", None)
    if code is None:
        return
    values = [python.__globals__.get(name) for name in code.co_names] + list(python.__defaults__ or ())
    for cell in python.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # Not assigned yet, or deleted.
            continue
    for value in values:
        held = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        yield from (item for item in held if isinstance(item, datasets.Dataset))


def was_made_before(variant: tf.Tensor, other: tf.Tensor) -> bool:
    """Whether one eager tensor was created before another."""
    return variant._id < other._id


D = datasets.Dataset
_experimental = tf.data.experimental
_as_written = tf.autograph.experimental.do_not_convert


def _numbers() -> tf.data.Dataset:
    return D.range(1, 30, 2)


def _capturing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function with a captured tensor as its first argument."""
    captured = tf.constant(7, tf.int64)
    return _as_written(lambda *arguments: function(captured, *arguments))


def _added() -> Callable[..., Any]:
    return _capturing(tf.add)


def _spread() -> Callable[..., Any]:
    return _capturing(D.range)


def _grouped_by_reducer() -> tf.data.Dataset:
    reducer = _experimental.Reducer(_added(), _capturing(lambda bias, total, x: total + x * bias), _added())
    return _numbers().apply(_experimental.group_by_reducer(_added(), reducer))


def _with_options() -> tf.data.Dataset:
    options = tf.data.Options()
    options.threading.private_threadpool_size = 2
    return _numbers().with_options(options)


def _scanned() -> tf.data.Dataset:
    state = {"b": tf.constant(3, tf.int64), "a": 0.5}
    return _numbers().scan(state, _capturing(lambda bias, old, x: ({**old, "b": old["b"] + x}, old["b"] * bias)))


EXAMPLES: dict[str, Callable[[], tf.data.Dataset]] = {
    "CacheDataset": lambda: _numbers().cache(name="kept"),
    "ParallelInterleaveDataset": lambda: _numbers().apply(
        _experimental.parallel_interleave(_spread(), 2, 3, False, 4, 1)
    ),
    "_AssertCardinalityDataset": lambda: _numbers().apply(_experimental.assert_cardinality(15)),
    "_BatchDataset": lambda: _numbers().batch(4, drop_remainder=True),
    "_ConcatenateDataset": lambda: _numbers().concatenate(D.range(2)),
    "_DenseToSparseBatchDataset": lambda: _numbers().batch(3).sparse_batch(2, [None]),
    "_DirectedInterleaveDataset": lambda: D.choose_from_datasets([_numbers(), D.range(3)], D.range(2).repeat(5)),
    "_FilterDataset": lambda: _numbers().filter(_capturing(tf.less)),
    "_FlatMapDataset": lambda: _numbers().flat_map(_spread()),
    "_GlobalShuffleDataset": lambda: _numbers().global_shuffle(seed=3, reshuffle_each_iteration=False),
    "_GroupByReducerDataset": _grouped_by_reducer,
    "_GroupByWindowDataset": lambda: _numbers().group_by_window(_added(), _capturing(lambda n, _, w: w.batch(n)), 3),
    "_IgnoreErrorsDataset": lambda: _numbers().ignore_errors(log_warning=True),
    "_InterleaveDataset": lambda: _numbers().interleave(_spread(), 2, 3),
    "_ListDataset": lambda: _experimental.from_list([{"b": [1], "a": "x"}, {"b": [2, 3], "a": "y"}]),
    "_MapAndBatchDataset": lambda: _numbers().apply(_experimental.map_and_batch(_added(), 4, None, True, 2)),
    "_MapDataset": lambda: _numbers().map(_added(), name="add"),
    "_OptionsDataset": _with_options,
    "_PaddedBatchDataset": lambda: _numbers().batch(2).padded_batch(3, [20], np.int64(7), drop_remainder=True),
    "_ParallelBatchDataset": lambda: _numbers().batch(4, True, num_parallel_calls=2, deterministic=True),
    "_ParallelInterleaveDataset": lambda: _numbers().skip(14).interleave(_spread(), 4, 3, 2, deterministic=False),
    "_ParallelMapDataset": lambda: _numbers().map(_added(), num_parallel_calls=3, deterministic=True),
    "_PrefetchDataset": lambda: _numbers().prefetch(3),
    "_RandomDataset": lambda: D.zip((D.random(seed=2, rerandomize_each_iteration=True), D.random(seed=3))),
    "_RangeDataset": lambda: D.range(9, 1, -2, output_type=tf.float32),
    "_RebatchDataset": lambda: _numbers().batch(4).rebatch([1, 3], drop_remainder=True),
    "_RepeatDataset": lambda: _numbers().repeat(2),
    "_ScanDataset": _scanned,
    "_ShardDataset": lambda: _numbers().shard(3, 2),
    "_ShuffleAndRepeatDataset": lambda: _numbers().apply(_experimental.shuffle_and_repeat(5, 2, seed=7)),
    "_ShuffleDataset": lambda: _numbers().shuffle(5, seed=7).shuffle(3, seed=2, reshuffle_each_iteration=False),
    "_SkipDataset": lambda: _numbers().skip(3),
    "_SnapshotDataset": lambda: _numbers().snapshot("never written", compression="GZIP", shard_func=_added()),
    "_SparseTensorSliceDataset": lambda: tf.compat.v1.data.Dataset.from_sparse_tensor_slices(tf.sparse.eye(3, 4)),
    "_TakeDataset": lambda: _numbers().take(3),
    "_TakeWhileDataset": lambda: _numbers().take_while(_capturing(tf.greater)),
    "_TensorDataset": lambda: D.from_tensors(([1, 2], "a")),
    "_TensorSliceDataset": lambda: D.from_tensor_slices({"b": [1, 2], "a": [3, 4]}),
    "_UnbatchDataset": lambda: _numbers().batch(4).unbatch(),
    "_UniqueDataset": lambda: _numbers().unique(),
    "_WindowDataset": lambda: _numbers().window(3, 2, 4, drop_remainder=True),
    "_ZipDataset": lambda: D.zip((_numbers(), (D.range(7), D.range(5)))),
}
