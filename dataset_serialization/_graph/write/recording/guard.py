"""The end of a recording that was cut short: an error, so that a wrong bound never shortens or repeats the data."""

import functools
from collections.abc import Iterable, Sequence

import tensorflow as tf

from dataset_serialization._graph.ir import ops
from dataset_serialization._graph.ir.pipeline import Library, Node, constant, copy_function, make
from dataset_serialization._tensorflow import protos, variants

_MESSAGE = (
    "This pass needs more elements of a stage than the writer recorded. It stopped where a later take or zip "
    "seemed to, which does not hold once an element fails. Write the dataset again, with the take after any "
    'ignore_errors, or with record="all".'
)
# Where the length is unknown, any that the later stages cannot reach gives them their true cardinality.
_OUT_OF_REACH = 2**31


def after(recording: Node, count: int, cardinality: int, flat: Sequence[tf.TensorSpec], library: Library) -> Node:
    """Takes the first `count` elements of a stage that has that cardinality."""
    declared = variants.structure(flat)
    if cardinality == tf.data.UNKNOWN_CARDINALITY:
        rest = _OUT_OF_REACH
    else:
        rest = cardinality if cardinality == tf.data.INFINITE_CARDINALITY else cardinality - count
    guard = make("AssertCardinalityDataset", [raising(flat, library), constant(rest, tf.int64)], **declared)
    return make("ConcatenateDataset", [recording, guard], **declared)


def raising(flat: Sequence[tf.TensorSpec], library: Library) -> Node:
    """Returns a stage that raises whenever an element is pulled from it."""
    span = [constant(number, tf.int64) for number in (0, 2**63 - 1, 1)]
    pulls = make("RangeDataset", span, **variants.structure([tf.TensorSpec([], tf.int64)]))
    name = protos.DatasetMetadata(name=b"past_the_recording").SerializeToString()
    stage = make("FlatMapDataset", [pulls], Targuments=[], metadata=name, **variants.structure(flat))
    stage.definition.attr["f"].func.name = library.add("past_the_recording", copy_function(_failing_function()))
    return stage


@functools.cache
def _failing_function() -> protos.FunctionDef:
    def fail(pull: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([tf.raw_ops.Assert(condition=pull < 0, data=[_MESSAGE])]):
            declared = variants.structure([tf.TensorSpec([], tf.int64)])
            return tf.raw_ops.RangeDataset(start=pull, stop=pull, step=1, **declared)

    return tf.function(fail, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int64)).function_def


def keep_errors_in_order(stages: Iterable[Node]) -> None:
    """A parallel stage runs ahead into the guard, and must not hand on that error before the elements."""
    for stage in stages:
        known = ops.signature(stage.op)
        if known and "deterministic" in known.attrs:
            stage.definition = protos.NodeDef(op=stage.op, attr=stage.definition.attr)
            stage.definition.attr["deterministic"].s = b"true"
