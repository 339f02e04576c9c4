"""Writes down how many datasets each `interleave` takes turns at. By default that follows the number of cores.

    before: interleave(f, cycle_length=AUTOTUNE)
    after:  interleave(f, cycle_length=8)

A length that is computed, or that lies inside a function, goes through a small function that replaces `AUTOTUNE`.
"""

import functools
from typing import Any

import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir import graph_defs, ops, path_functions, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, constant, copy_function
from dataset_serialization._tensorflow import datasets, protos, variants

OPS = stage_table.INTERLEAVE | stage_table.PARALLEL_INTERLEAVE
_FUNCTION = "cycle_length"  # The stem of the name of the function that replaces AUTOTUNE.
_AUTOTUNE = int(tf.data.AUTOTUNE)
_MORE_THAN_ANY_CORES = 2**16
_INT64 = tf.TensorSpec([], tf.int64)


def pin(pipeline: Pipeline) -> None:
    """Pins each interleave of the pipeline and of its functions whose cycle length is, or may be, `AUTOTUNE`."""
    library, nodes = pipeline.library, pipeline.nodes()
    bodies = [(name, graph_defs.parse_function(library[name], library).nodes) for name in library.reachable(nodes)]
    for owner, body in [(None, nodes), *bodies]:
        for stage in body:
            if stage.op in OPS and stage.scalar("cycle_length") in (None, _AUTOTUNE) and not _is_pinned(stage):
                _pin_stage(stage, owner, library)


def _is_pinned(stage: Node) -> bool:
    """Whether an earlier write has put its function before the cycle length."""
    source: Any = stage.input("cycle_length")
    return source.op.startswith(_FUNCTION)


def _pin_stage(stage: Node, owner: str | None, library: Library) -> None:
    """Pins one interleave. `owner` is the function that it lies in, or None."""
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
        function = library.add(_FUNCTION, copy_function(_in_place_of_autotune(length)))
        path_functions.insert(library, function, stage, position, owner)


@functools.cache
def _in_place_of_autotune(length: int) -> protos.FunctionDef:
    """Returns a function that gives `length` for `AUTOTUNE`, and any other number as it is."""

    def choose(given: tf.Tensor) -> tf.Tensor:
        return tf.where(given == _AUTOTUNE, tf.constant(length, tf.int64), given)

    return tf.function(choose, autograph=False).get_concrete_function(_INT64).function_def


def _measure(parallel_calls: int | None) -> int:
    """Returns the cycle length that TensorFlow chooses on this machine.

    No op tells it. So this interleaves datasets that each give their number twice, and counts until 0 comes again.
    """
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
    """Returns a function from a number to a dataset that gives it twice."""

    def twice(number: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.TensorSliceDataset(components=[tf.stack([number, number])], output_shapes=[[]])

    return tf.function(twice, autograph=False).get_concrete_function(_INT64)
