"""Defers the reading of mapped rows until after the stages that only choose and order them.

    before:  rows.shuffle(n).take(k)                   the shuffle holds whole rows
    after:   range(len(rows)).shuffle(n).take(k).map(read)

Reading a row is pure and gives one element for one number, so the elements are the same. `moved_past` is the rule.
`Deferred` applies it to a graph just before that runs, and `restored.py` to each call on a loaded dataset. Recorded
batches pass through here too, mapped or not, to be batched again so that they show their size.
"""

from collections.abc import Sequence

from dataset_serialization._graph.ir import build, pseudo_stages, row_sources, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, topological_order
from dataset_serialization._graph.ir.row_sources import NUMBER, RowSource
from dataset_serialization._graph.runtime import mapped_arrays
from dataset_serialization._graph.runtime.lookups import Lookup
from dataset_serialization._tensorflow import variants

CHOOSING = stage_table.CHOOSING | pseudo_stages.PASSING_ELEMENTS


def _is_built(node: Node) -> bool:
    return node.built is not None


def is_needed(roots: Sequence[Node]) -> bool:
    """Whether the graph has mapped arrays or recorded batches that are not built yet."""
    return any(
        mapped_arrays.is_mapped(node) or row_sources.has_batches(node) for node in topological_order(roots, _is_built)
    )


class Deferred:
    """A copy of the graph behind `roots`, with each read deferred as far as it can be.

    The nodes and the library that it is given do not change.

    Attributes:
        nodes: for each node, the one that gives the same.
        lookups: for each stage whose elements are mapped rows, their numbers.
    """

    def __init__(self, roots: Sequence[Node], library: Library) -> None:
        self.library = Library(library)
        self.nodes: dict[Node, Node] = {}
        self.lookups: dict[Node, Lookup] = {}
        order = topological_order(roots, _is_built)
        self._one_by_one = any(node.op in stage_table.GLOBAL_SHUFFLE for node in order)
        for node in order:
            self.nodes[node] = self._new(node) if (node.inputs or node.controls) and not _is_built(node) else node
        mapped_arrays.gather_without_copying(order, self.library)

    def _new(self, node: Node) -> Node:
        twin = node.copy()
        twin.inputs = [self.nodes[source] for source in node.inputs]
        twin.controls = [self.nodes[source] for source in node.controls]
        source = None if node.controls else RowSource.read_by(twin)
        is_mapped = source is not None and any(map(mapped_arrays.is_mapped, source.constants))
        if source is not None and (is_mapped or source.batches):
            lookup = Lookup(
                source, twin.inputs[0] if node.op in stage_table.MAP else row_sources.numbers(0, source.count)
            )
            if is_mapped:
                self.lookups[node] = lookup
            return lookup.stage(self.library, self._one_by_one)
        if node.op not in CHOOSING or node.inputs[0] not in self.lookups or is_unseeded_fixed_shuffle(node):
            return mapped_arrays.read_in_place(twin, self.library)
        lookup = moved_past(twin, self.lookups[node.inputs[0]])
        # Where the numbers would hide the batch size, the stage itself runs over the batches.
        if not (lookup.hides_batch_size and node.op in stage_table.SHUFFLING):
            self.lookups[node] = lookup
        return twin if lookup.hides_batch_size else lookup.stage(self.library, self._one_by_one)


def is_unseeded_fixed_shuffle(stage: Node) -> bool:
    """Whether the stage is `shuffle(reshuffle_each_iteration=False)` with no seed.

    It stays on the elements, so that a later write can read the seeds that it drew.
    """
    is_fixed = stage.op in stage_table.SHUFFLING and not stage.attr("reshuffle_each_iteration").b
    return is_fixed and (stage.scalar("seed"), stage.scalar("seed2")) == (0, 0)


def moved_past(stage: Node, lookup: Lookup) -> Lookup:
    """Returns the rows that a choosing stage gives of `lookup`, as that stage over their numbers."""
    numbers = build.changed(stage, [lookup.numbers, *stage.inputs[1:]], **variants.structure([NUMBER]))
    return Lookup(lookup.source, numbers)
