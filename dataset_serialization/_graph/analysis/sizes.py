"""Works out from the graph, with nothing built, how many elements a stage has."""

from dataset_serialization._graph.ir import build, integers, pseudo_stages, stage_table
from dataset_serialization._graph.ir.build import INFINITE, UNKNOWN
from dataset_serialization._graph.ir.pipeline import Node, topological_order
from dataset_serialization._graph.ir.program_index import ProgramIndex
from dataset_serialization._graph.ir.pseudo_stages import COUNTED, COUNTER, EPOCHS, PASS

_ONE_EACH = stage_table.giving(stage_table.Gives.ONE_EACH, stage_table.Gives.REORDERED) | {PASS}
_REPEATING = stage_table.REPEATING | {EPOCHS}
_WITH_COUNT = _REPEATING | stage_table.SHARD | stage_table.SKIP | stage_table.TAKE
_NEVER_KNOWN = stage_table.having(stage_table.Fact.UNSIZED)


class Sizes:
    """Works out the cardinality of stages, and remembers it."""

    def __init__(self) -> None:
        self._reported: dict[Node, int | None] = {}
        self._doubtful: set[Node] = set()

    def reported(self, stage: Node) -> int | None:
        """Returns what `Dataset.cardinality` would, or None if only TensorFlow can tell."""
        for node in topological_order([stage], lambda node: node in self._reported):
            if node not in self._reported:
                sources = build.dataset_inputs(node)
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
    """Returns a stage's cardinality from those of its inputs, or None if only TensorFlow can tell."""
    op = node.op
    if op == COUNTER or op in stage_table.RANDOM:
        return INFINITE
    if op in _NEVER_KNOWN:  # Over an endless input, newer versions of TensorFlow call some of these endless too.
        return None if INFINITE in sources or None in sources else UNKNOWN
    if op == COUNTED or op in stage_table.ASSERT_CARDINALITY:
        return integers.known(node.inputs[1])
    if not sources:
        return _size_of_source(node)
    sizes = [size for size in sources if size is not None]
    if len(sizes) < len(sources):
        return None
    if op in stage_table.PER_ELEMENT and not node.attr("preserve_cardinality").b:
        return UNKNOWN  # Its function can end the dataset.
    if op in _ONE_EACH:
        return sizes[0]
    if op in stage_table.ZIP:
        return UNKNOWN if UNKNOWN in sizes else min((size for size in sizes if size >= 0), default=INFINITE)
    if op in stage_table.CONCATENATE:
        return INFINITE if INFINITE in sizes else UNKNOWN if UNKNOWN in sizes else sum(sizes)
    if op in stage_table.EVEN_BATCHES:
        return _size_of_batches(node, sizes[0])
    position = 4 if op in stage_table.SHUFFLE_AND_REPEAT else 1
    count = integers.known(node.inputs[position]) if op in _WITH_COUNT else None
    return None if count is None else _size_with_count(node, sizes[0], count)


def _size_of_source(node: Node) -> int | None:
    if node.op in stage_table.FROM_TENSORS:
        return 1
    if node.op in stage_table.FROM_SLICES and node.inputs and node.inputs[0].op == "Const":
        first = node.inputs[0]
        shape = [one.size for one in first.attr("value").tensor.tensor_shape.dim]
        return next(iter(shape if first.value is None else first.value.shape), None)
    if node.op in stage_table.RANGE:
        start, stop, step = map(integers.known, node.inputs)
        if start is not None and stop is not None and step and abs(stop) < integers.MAX:
            return max(0, -((start - stop) // step))
    return None


def _size_of_batches(node: Node, size: int) -> int | None:
    batch_size, drops = build.batch_size(node), build.drops_remainder(node)
    if batch_size is None or drops is None:
        return None
    return size if size < 0 else size // batch_size if drops else -(-size // batch_size)


def _size_with_count(node: Node, size: int, count: int) -> int | None:
    """Returns the cardinality of a `repeat`, `take`, `skip` or `shard` over `size` elements."""
    if node.op in _REPEATING:
        if size == 0 or count == 0:
            return 0
        if count < 0:
            return INFINITE if count == INFINITE else None
        return size if size < 0 else size * count if size * count <= integers.MAX else None
    if node.op in stage_table.TAKE and count >= INFINITE:
        return size if size == UNKNOWN or count == INFINITE else count if size == INFINITE else min(size, count)
    if node.op in stage_table.SKIP:
        return size if size < 0 else 0 if count < 0 else max(0, size - count)
    if node.op in stage_table.SHARD and count > 0 and (index := integers.known(node.inputs[2])) is not None:
        return size if size < 0 else size // count + (index < size % count)
    return None


def cardinality_of(stage: Node) -> integers.Int:
    """Returns what `Dataset.cardinality` would: as a number if the graph shows it, or else as a node that asks."""
    size = Sizes().reported(stage)
    return pseudo_stages.cardinality(stage) if size is None else size


def is_endless(stage: Node, program: ProgramIndex) -> bool:
    """Whether the stage never ends, unless an input is empty. A `filter` or an `interleave` hides that from `Sizes`."""
    endless: set[Node] = set()
    sizes = Sizes()
    for node in topological_order([stage]):
        sources = node.inputs if node.op == "Identity" else build.dataset_inputs(node)
        if _never_ends(node, [source in endless for source in sources], sizes):
            endless.add(node)
        elif node.op in stage_table.FLATTENING and sizes.reported(node.inputs[0]) != 0:
            [function] = program.called_by(node)
            endless.update([node] if is_endless(program.bodies[function].results[0], program) else [])
    return stage in endless


def _never_ends(node: Node, sources: list[bool], sizes: Sizes) -> bool:
    """Whether a stage is endless, given which of its inputs are."""
    if node.op == COUNTER or node.op in stage_table.RANDOM:
        return True
    if node.op in stage_table.RANGE:
        return integers.known(node.inputs[1]) == integers.MAX  # As `enumerate` has it.
    if node.op in _REPEATING:
        count = integers.known(node.input("count") or node.inputs[1]) or 0
        return count != 0 and (sources[0] or (count < 0 and sizes.reported(node.inputs[0]) != 0))
    if node.op in stage_table.TAKE:
        return sources[0] and (integers.known(node.inputs[1]) or 0) < 0
    if node.op in stage_table.CHOOSE:
        selector, *branches = sources
        return selector and (all(branches) if node.attr("stop_on_empty_dataset").b else any(branches))
    if node.op in stage_table.ZIP:
        return all(sources)
    return any(sources) and node.op not in stage_table.TAKE_WHILE
