"""The cardinality of stages, worked out from the graph with nothing built."""

from dataset_serialization._graph.loading.replay import integers, stages
from dataset_serialization._graph.loading.replay.stages import INFINITE, UNKNOWN
from dataset_serialization._graph.loading.replay.stand_ins import COUNTED, COUNTER, EPOCHS, PASS
from dataset_serialization._graph.model import ops
from dataset_serialization._graph.model.pipeline import Node, in_order

_KEEPING = (ops.TRANSPARENT | ops.SHUFFLES | {PASS}) - {"AssertCardinalityDataset"}
_KEEPING |= stages.versions("GlobalShuffle", "ParseExample")
_REPEATING = stages.SHUFFLES_AND_REPEATS | {"RepeatDataset", EPOCHS}
_WITH_COUNT = _REPEATING | {"ShardDataset", "SkipDataset", "TakeDataset"}
_MAPPING = ops.MAPS | stages.versions("Scan")
_NEVER_KNOWN = stages.FLAT_MAPS | stages.PREDICATES | stages.GROUPINGS | ops.IGNORING_ERRORS
_NEVER_KNOWN |= stages.versions("CSV", "FixedLengthRecord", "Sql", "TextLine", "TFRecord", "Unique")


class Sizes:
    def __init__(self) -> None:
        self._reported: dict[Node, int | None] = {}
        self._doubtful: set[Node] = set()

    def reported(self, stage: Node) -> int | None:
        """Returns what `Dataset.cardinality` would, or None if only TensorFlow can tell."""
        for node in in_order([stage], lambda node: node in self._reported):
            if node not in self._reported:
                sources = stages.dataset_inputs(node)
                sizes = [self._reported[source] for source in sources]
                self._reported[node] = _size(node, sizes)
                # `repeat()` of a stage of unknown size counts as endless, even if that stage is empty.
                may_be_empty = node.op in _REPEATING and sizes[0] in (None, UNKNOWN)
                if may_be_empty or not self._doubtful.isdisjoint(sources):
                    self._doubtful.add(node)
        return self._reported[stage]

    def certain(self, stage: Node) -> int | None:
        """Returns the number of elements, if that is finite and beyond doubt."""
        size = self.reported(stage)
        return None if size is None or size < 0 or stage in self._doubtful else size


def _size(node: Node, sources: list[int | None]) -> int | None:
    op = node.op
    if op == COUNTER or "RandomDataset" in op:
        return INFINITE
    if op in _NEVER_KNOWN:  # Over an endless input, newer versions of TensorFlow call some of these endless too.
        return None if INFINITE in sources or None in sources else UNKNOWN
    if op in (COUNTED, "AssertCardinalityDataset"):
        return integers.known(node.inputs[1])
    if not sources:
        return _size_of_source(node)
    sizes = [size for size in sources if size is not None]
    if len(sizes) < len(sources):
        return None
    if op in _KEEPING:
        return sizes[0]
    if op in _MAPPING:
        return sizes[0] if node.attr("preserve_cardinality").b else UNKNOWN
    if op == "ZipDataset":
        return UNKNOWN if UNKNOWN in sizes else min((size for size in sizes if size >= 0), default=INFINITE)
    if op == "ConcatenateDataset":
        return INFINITE if INFINITE in sizes else UNKNOWN if UNKNOWN in sizes else sum(sizes)
    if op in stages.EVEN_BATCHES:
        return _size_of_batches(node, sizes[0])
    position = 4 if op in stages.SHUFFLES_AND_REPEATS else 1
    count = integers.known(node.inputs[position]) if op in _WITH_COUNT else None
    return None if count is None else _size_with_count(node, sizes[0], count)


def _size_of_source(node: Node) -> int | None:
    if node.op == "TensorDataset":
        return 1
    if node.op == "TensorSliceDataset" and node.inputs and node.inputs[0].op == "Const":
        first = node.inputs[0]
        shape = [one.size for one in first.attr("value").tensor.tensor_shape.dim]
        return next(iter(shape if first.value is None else first.value.shape), None)
    if node.op == "RangeDataset":
        start, stop, step = map(integers.known, node.inputs)
        if start is not None and stop is not None and step and abs(stop) < integers.MAX:
            return max(0, -((start - stop) // step))
    return None


def _size_of_batches(node: Node, size: int) -> int | None:
    batch_size, drops = stages.batch_size(node), stages.drops_remainder(node)
    if batch_size is None or drops is None:
        return None
    if node.op in stages.MAPS_AND_BATCHES and not node.attr("preserve_cardinality").b:
        return UNKNOWN
    return size if size < 0 else size // batch_size if drops else -(-size // batch_size)


def _size_with_count(node: Node, size: int, count: int) -> int | None:
    if node.op in _REPEATING:
        if size == 0 or count == 0:
            return 0
        if count < 0:
            return INFINITE if count == INFINITE else None
        return size if size < 0 else size * count if size * count <= integers.MAX else None
    if node.op == "TakeDataset" and count >= INFINITE:
        return size if size == UNKNOWN or count == INFINITE else count if size == INFINITE else min(size, count)
    if node.op == "SkipDataset":
        return size if size < 0 else 0 if count < 0 else max(0, size - count)
    if node.op == "ShardDataset" and count > 0 and (index := integers.known(node.inputs[2])) is not None:
        return size if size < 0 else size // count + (index < size % count)
    return None
