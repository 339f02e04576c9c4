"""How many elements one pass over a pipeline can take from each of its stages.

A bound passes up through a stage only by a rule of this file. Any other stage may take all of its input.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from dataset_serialization._graph.ir import ops, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, constant, copy_function, make
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._tensorflow import protos, variants

Count = Callable[[str], float]  # Reads a stage's input by its name.
Rule = Callable[[float, Count], float]  # How many elements a stage takes from an input to yield so many.

# These never raise an error of their own, so each element that they take counts toward the bound.
_NEVER_RAISING: dict[str, Rule] = {
    **dict.fromkeys(stage_table.TRANSPARENT - {"AssertCardinalityDataset"}, lambda wanted, count: wanted),
    # Neither needs more from one pass over one input than it yields in all.
    **dict.fromkeys(("ConcatenateDataset", "RepeatDataset"), lambda wanted, count: wanted),
    # The buffer is filled before the first element, and topped up before each later one.
    **dict.fromkeys(stage_table.SHUFFLE, lambda wanted, count: wanted + count("buffer_size") - 1),
    "ShardDataset": lambda wanted, count: wanted * count("num_shards"),
    "SkipDataset": lambda wanted, count: wanted + count("count"),
    "TakeDataset": lambda wanted, count: min(wanted, count("count")),
}
_ONE_FOR_ONE = stage_table.TRANSPARENT | stage_table.MAPS | {"ScanDataset"}
_BATCHES = stage_table.PLAIN_BATCHES | {"DenseToSparseBatchDataset", "MapAndBatchDataset", "PaddedBatchDatasetV2"}
_RULES: dict[str, Rule] = {
    **_NEVER_RAISING,
    **dict.fromkeys(_ONE_FOR_ONE, lambda wanted, count: wanted),
    **dict.fromkeys(_BATCHES, lambda wanted, count: wanted * count("batch_size")),
    # Up to the last element of the last window.
    "WindowDataset": lambda wanted, count: (wanted - 1) * count("shift") + (count("size") - 1) * count("stride") + 1,
}
_NEVER_LONGER = _ONE_FOR_ONE | stage_table.SHUFFLE | _BATCHES | {"FilterDataset", "SkipDataset", "TakeDataset"}


class Bounds:
    """Attributes: demand: for each stage, the most elements that one pass can take from it."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._library = pipeline.library
        self._sizes: dict[Node, float] = {}
        self.demand: dict[Node, float] = {}
        # An element that raises does not count toward a `take`, so a later `ignore_errors` asks for another.
        before_ignoring: set[Node] = set()
        for node in reversed(pipeline.nodes()):
            wanted = self.demand.setdefault(node, math.inf)
            if node in before_ignoring or not stage_table.IGNORE_ERRORS.isdisjoint(self._library.op_names([node])):
                before_ignoring.update(node.inputs)
            has_rule = node not in before_ignoring or node.op in _NEVER_RAISING
            for position, source in enumerate(node.inputs):
                taken = self._taken(node, position, wanted) if source.is_stage and has_rule else math.inf
                self.demand[source] = max(self.demand.get(source, 0), taken)

    def _taken(self, stage: Node, position: int, wanted: float) -> float:
        if stage.op == "ZipDataset":
            # It pulls from its inputs in turn, so once more from the one that ends and from each before it.
            return min(wanted, *(self.most_elements(other) + (at >= position) for at, other in enumerate(stage.inputs)))
        if stage.op == "DirectedInterleaveDataset":
            # Each number of the selector, which is the first input, pulls at most one element.
            return min(wanted, self.most_elements(stage.inputs[0])) if position else math.inf
        if position > 0 and stage.op != "ConcatenateDataset":
            return math.inf  # A function captured it.
        if wanted == 0:
            return 0
        taken = _RULES[stage.op](wanted, functools.partial(_count, stage)) if stage.op in _RULES else math.inf
        return math.inf if math.isnan(taken) else taken

    def most_elements(self, stage: Node) -> float:
        """Returns the most elements that a stage can yield."""
        if stage not in self._sizes:
            most, source = math.inf, stage
            while source.op in _NEVER_LONGER:
                most = min(most, _count(source, "count")) if source.op == "TakeDataset" else most
                source = source.inputs[0]
            known = variants.cardinality(evaluation.variant_of(stage, self._library))
            self._sizes[stage] = known if known >= 0 else most
        return self._sizes[stage]


def _count(stage: Node, name: str) -> float:
    """Returns an input that counts elements. A negative one stands for all of them."""
    value = stage.scalar(name)
    return math.inf if value is None or value < 0 else int(value)


_MESSAGE = (
    "This pass needs more elements of a stage than the writer recorded. It stopped where a later take or zip "
    "seemed to, which does not hold once an element fails. Write the dataset again, with the take after any "
    'ignore_errors, or with record="all".'
)
# Where the length is unknown, any that the later stages cannot reach gives them their true cardinality.
_OUT_OF_REACH = 2**31


def with_end_guard(
    recording: Node, count: int, cardinality: int, flat: Sequence[tf.TensorSpec], library: Library
) -> Node:
    """Takes the first `count` elements of a stage that has that cardinality."""
    declared = variants.structure(flat)
    if cardinality == tf.data.UNKNOWN_CARDINALITY:
        rest = _OUT_OF_REACH
    else:
        rest = cardinality if cardinality == tf.data.INFINITE_CARDINALITY else cardinality - count
    guard = make("AssertCardinalityDataset", [raising_stage(flat, library), constant(rest, tf.int64)], **declared)
    return make("ConcatenateDataset", [recording, guard], **declared)


def raising_stage(flat: Sequence[tf.TensorSpec], library: Library) -> Node:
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
