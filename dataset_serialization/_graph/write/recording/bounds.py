"""How many elements one pass over a pipeline can take from each of its stages.

A bound passes up through a stage only by a rule of this file. Any other stage may take all of its input.
"""

import functools
import math
from collections.abc import Callable

from dataset_serialization._graph.ir import stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._tensorflow import variants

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
