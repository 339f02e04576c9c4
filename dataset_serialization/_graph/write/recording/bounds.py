"""Works out how many elements a pass can take from each stage, so that a recording can stop there.

    before: from_generator(endless) -> batch(4) -> take(10)
    after:  <40 rows> -> concatenate(<raises>) -> batch(4) -> take(10)

A bound passes up through a stage only by a rule of this file. Any other stage may take all of its input. A recording
that was cut short ends in an error, so that a wrong bound never shortens or repeats the data in silence.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from dataset_serialization._graph.ir import build, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, copy_function
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._tensorflow import protos, variants

Count = Callable[[str], float]  # Reads a stage's input by its name.
Rule = Callable[[float, Count], float]  # How many elements a stage takes from an input to yield so many.

# These never raise an error of their own, so each element that they take counts toward the bound.
_NEVER_RAISING: dict[str, Rule] = {
    **dict.fromkeys(stage_table.TRANSPARENT - stage_table.ASSERT_CARDINALITY, lambda wanted, count: wanted),
    # Neither needs more from one pass over one input than it yields in all.
    **dict.fromkeys(stage_table.CONCATENATE | stage_table.REPEAT, lambda wanted, count: wanted),
    # The buffer is filled before the first element, and topped up before each later one.
    **dict.fromkeys(stage_table.SHUFFLE, lambda wanted, count: wanted + count("buffer_size") - 1),
    stage_table.SHARD.op: lambda wanted, count: wanted * count("num_shards"),
    stage_table.SKIP.op: lambda wanted, count: wanted + count("count"),
    stage_table.TAKE.op: lambda wanted, count: min(wanted, count("count")),
}
_ONE_FOR_ONE = stage_table.TRANSPARENT | stage_table.MAPS | stage_table.SCAN
_RULES: dict[str, Rule] = {
    **_NEVER_RAISING,
    **dict.fromkeys(_ONE_FOR_ONE, lambda wanted, count: wanted),
    **dict.fromkeys(stage_table.BATCHING, lambda wanted, count: wanted * count("batch_size")),
    # Up to the last element of the last window.
    stage_table.WINDOW.op: lambda wanted, count: (
        (wanted - 1) * count("shift") + (count("size") - 1) * count("stride") + 1
    ),
}
_NEVER_LONGER = (
    _ONE_FOR_ONE | stage_table.SHUFFLE | stage_table.BATCHING | stage_table.FILTER | stage_table.SKIP | stage_table.TAKE
)


class Bounds:
    """The bounds of one pipeline.

    Attributes:
        demand: for each stage, the most elements that one pass can take from it.
    """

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
        """Returns the most elements that a stage takes from its input at `position`, to yield `wanted`."""
        if stage.op in stage_table.ZIP:
            # It pulls from its inputs in turn, so once more from the one that ends and from each before it.
            return min(wanted, *(self.most_elements(other) + (at >= position) for at, other in enumerate(stage.inputs)))
        if stage.op in stage_table.CHOOSE:
            # Each number of the selector, which is the first input, pulls at most one element.
            return min(wanted, self.most_elements(stage.inputs[0])) if position else math.inf
        if position > 0 and stage.op not in stage_table.CONCATENATE:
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
                most = min(most, _count(source, "count")) if source.op in stage_table.TAKE else most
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
    """Returns the recording of a stage's first `count` elements, with its cardinality and an error after them."""
    if cardinality == tf.data.UNKNOWN_CARDINALITY:
        rest = _OUT_OF_REACH
    else:
        rest = cardinality if cardinality == tf.data.INFINITE_CARDINALITY else cardinality - count
    guard = build.stage(stage_table.ASSERT_CARDINALITY.op, [raising_stage(flat, library), rest], flat)
    return build.stage(stage_table.CONCATENATE.op, [recording, guard], flat)


def raising_stage(flat: Sequence[tf.TensorSpec], library: Library) -> Node:
    """Returns a stage that raises whenever an element is pulled from it."""
    name = protos.DatasetMetadata(name=b"past_the_recording").SerializeToString()
    function = build.function_attr(library.add("past_the_recording", copy_function(_failing_function())))
    pulls = build.numbers(0, 2**63 - 1)
    return build.stage(stage_table.FLAT_MAP.op, [pulls], flat, f=function, Targuments=[], metadata=name)


@functools.cache
def _failing_function() -> protos.FunctionDef:
    """Returns a function for `flat_map` that always raises."""

    def fail(pull: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([tf.raw_ops.Assert(condition=pull < 0, data=[_MESSAGE])]):
            declared = variants.structure([tf.TensorSpec([], tf.int64)])
            return tf.raw_ops.RangeDataset(start=pull, stop=pull, step=1, **declared)

    return tf.function(fail, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int64)).function_def


def keep_errors_in_order(stages: Iterable[Node]) -> None:
    """Makes parallel stages deterministic, as one that runs ahead into the guard must give its elements first."""
    for stage in stages:
        known = ops.signature(stage.op)
        if known and "deterministic" in known.attrs:
            stage.definition = protos.NodeDef(op=stage.op, attr=stage.definition.attr)
            stage.definition.attr["deterministic"].s = b"true"
