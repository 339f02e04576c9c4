"""Writes down how many datasets each `interleave` takes turns at, which by default follows the number of cores."""

import functools
from typing import Any

import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir import graph_defs, ops, path_functions
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, constant, copy_function
from dataset_serialization._tensorflow import datasets, protos, variants

OPS = frozenset(
    {"InterleaveDataset", "LegacyParallelInterleaveDatasetV2"}
    | {f"ParallelInterleaveDatasetV{version}" for version in (2, 3, 4)}
)
_AUTOTUNE = int(tf.data.AUTOTUNE)
_MORE_THAN_ANY_CORES = 2**16
_INT64 = tf.TensorSpec([], tf.int64)


def pin(pipeline: Pipeline) -> None:
    library, nodes = pipeline.library, pipeline.nodes()
    bodies = [(name, graph_defs.parse_function(library[name], library).nodes) for name in library.reachable(nodes)]
    for owner, body in [(None, nodes), *bodies]:
        for stage in body:
            if stage.op in OPS and stage.scalar("cycle_length") in (None, _AUTOTUNE) and not _is_pinned(stage):
                _pin_stage(stage, owner, library)


def _is_pinned(stage: Node) -> bool:
    source: Any = stage.input("cycle_length")
    return source.op.startswith("cycle_length")


def _pin_stage(stage: Node, owner: str | None, library: Library) -> None:
    is_parallel = stage.input("num_parallel_calls") is not None
    calls = stage.scalar("num_parallel_calls")
    if is_parallel and calls is None:
        if stage.scalar("cycle_length") == _AUTOTUNE:
            raise SerializationError(
                "An interleave computes its num_parallel_calls and has no cycle_length, so its order depends on the "
                "number of cores. Pass cycle_length=."
            )
        return
    length = _measure(int(calls) if is_parallel else None)
    position = ops.input_positions(stage.definition, "cycle_length")[0]
    if owner is None and stage.inputs[position].op == "Const":
        stage.inputs[position] = constant(length, tf.int64)
    else:
        function = library.add("cycle_length", copy_function(_in_place_of_autotune(length)))
        path_functions.insert(library, function, stage, position, owner)


@functools.cache
def _in_place_of_autotune(length: int) -> protos.FunctionDef:
    def choose(given: tf.Tensor) -> tf.Tensor:
        return tf.where(given == _AUTOTUNE, tf.constant(length, tf.int64), given)

    return tf.function(choose, autograph=False).get_concrete_function(_INT64).function_def


def _measure(parallel_calls: int | None) -> int:
    """Runs an interleave of pairs with TensorFlow's default, and counts the elements until the first comes again."""
    declared = variants.structure([_INT64])
    numbers = datasets.variant_of(datasets.Dataset.range(_MORE_THAN_ANY_CORES))
    common = dict(
        input_dataset=numbers, other_arguments=[], cycle_length=_AUTOTUNE, block_length=1, f=_twice(), **declared
    )
    if parallel_calls is None:
        variant = tf.raw_ops.InterleaveDataset(**common)
    else:
        variant = tf.raw_ops.ParallelInterleaveDatasetV3(
            num_parallel_calls=parallel_calls, deterministic="true", **common
        )
    elements = variants.elements(variants.without_lookahead(variant), [_INT64])
    return next(position for position, [number] in enumerate(elements) if position != int(number))


@functools.cache
def _twice() -> Any:
    def twice(number: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.TensorSliceDataset(components=[tf.stack([number, number])], output_shapes=[[]])

    return tf.function(twice, autograph=False).get_concrete_function(_INT64)
