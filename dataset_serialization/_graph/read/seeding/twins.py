"""Keeps branches together that drew the same random values in the sender, such as an image and its mask.

    sender:      zip(images.map(flip(seed=1)).repeat(), masks.repeat().map(flip(seed=1)))
    plain keys:  the images' keys jump at each epoch, and the masks' count on, so the two come apart
    with this:   both ops count their own draws, as they did in the sender

*Twins* are random ops or reshuffles with the same seeds, in different inputs of one `zip`. In the sender, the n-th draw
of one equals the n-th draw of the other. Under a seed they agree only if their n-th draws get the same key, which
depends on the way from the `zip` to each of them. This module compares those ways.
"""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import integers, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Node, topological_order
from dataset_serialization._graph.ir.program_index import ProgramIndex
from dataset_serialization._graph.read.seeding import keys
from dataset_serialization._graph.read.seeding.plan import Plan

_CUTTING = stage_table.TAKE | stage_table.TAKE_WHILE


class Remedies(NamedTuple):
    """What has to change so that all twins agree.

    Attributes:
        unsized: stages whose keys step between epochs as if their size were unknown. That costs nothing.
        self_counting: ops and reshuffles that count their own draws. The ops then run in sequence.
    """

    unsized: frozenset[Node] = frozenset()
    self_counting: frozenset[Node] = frozenset()


class _Level(NamedTuple):
    """One step on the way to a twin: a node that calls a function for each element, or a reshuffle.

    Attributes:
        repeats: the counts of the `repeat` stages that follow it, the last one first.
        is_cut: whether a stage follows it that may end its input early.
        has_cut_epochs: whether such a stage comes before one of those repeats.
    """

    node: Node
    repeats: tuple[int | None, ...] = ()
    is_cut: bool = False
    has_cut_epochs: bool = False


@dataclasses.dataclass(frozen=True)
class _Way:
    """How a random node is reached from a later node: through `levels`, the outermost first, and perhaps a cache."""

    twin: Node
    levels: tuple[_Level, ...] = ()
    is_cached: bool = False


def remedies(program: ProgramIndex, plan: Plan, sizes: keys.EpochSizes) -> Remedies:
    """Returns what keeps the pipeline's twins together. Most pipelines need nothing."""
    zips = [node for node in program.nodes if node.op in stage_table.ZIP]
    groups = {node: group for node in plan.reseeded if (group := _group_of(node, plan))} if zips else {}
    if len(set(groups.values())) == len(groups) and not any(len(set(one.inputs)) > 1 for one in zips if groups):
        return Remedies()
    ways, repeated = _Ways(program, groups.keys()), _before_repeats(program)
    meetings = [(branches, one in repeated) for one in zips for branches in _by_group(one, ways, groups)]
    unsized: set[Node] = set()
    while True:  # A stage that loses its size may have further twins in it.
        apart = [meeting for meeting in meetings if not _agree(*meeting, sizes, unsized)]
        cheap = [branches for branches, is_repeated in apart if is_repeated and _agree(branches, True, sizes, None)]
        found = {level.node for branches in cheap for way in set().union(*branches) for level in way.levels[:1]}
        if found <= unsized:
            break
        unsized |= found
    # Parallel calls draw in any order, so those twins did not agree in the sender either.
    counting = {groups[way.twin] for branches, _ in apart if not _race(branches) for way in branches[0]}
    return Remedies(frozenset(unsized), frozenset(node for node in groups if groups[node] in counting))


def _group_of(node: Node, plan: Plan) -> Hashable:
    """Returns a value that twins share, or None for a node that can have no twin."""
    if node in plan.states:
        return plan.states[node][1]
    seeds = seeds_as_given(node)
    if seeds == (0, 0):
        return None
    shape = node.input("shape")
    size = math.prod(shape.tensor().numpy().ravel().tolist()) if shape and shape.op == "Const" else None
    return seeds if node.is_stage else (seeds, node.op, size)


def seeds_as_given(node: Node) -> tuple[int | None, int | None]:
    """Returns a node's seeds, with None for one that is computed.

    Inside a function, `shuffle(seed=1)` does not take its second seed as a constant, but selects it at run time.
    """
    first, second = randomness.seeds(node)
    chosen = node.input("seed2")
    if first and chosen and chosen.op in ("Select", "SelectV2"):
        second = integers.known(chosen.inputs[2])
    return first, second


def _before_repeats(program: ProgramIndex) -> set[Node]:
    """Returns the nodes that a `repeat` follows, in the pipeline or in the same function."""
    repeats = (node for node in program.nodes if node.op in stage_table.REPEATING)
    return set(topological_order(repeat.inputs[0] for repeat in repeats))


def _by_group(zip_stage: Node, ways: "_Ways", groups: dict[Node, Hashable]) -> list[list[set[_Way]]]:
    """Returns, for each group of twins that meet in the zip, their ways in each input that has some."""
    found: dict[Hashable, dict[int, set[_Way]]] = collections.defaultdict(dict)
    for position, source in enumerate(zip_stage.inputs):
        for way in ways.behind(source):
            found[groups[way.twin]].setdefault(position, set()).add(way)
    return [list(branches.values()) for branches in found.values() if len(branches) > 1]


def _race(branches: list[set[_Way]]) -> bool:
    levels = (level for ways in branches for way in ways if not way.twin.is_stage for level in way.levels)
    return any(level.node.scalar("num_parallel_calls") not in (None, 1) for level in levels)


def _agree(branches: list[set[_Way]], is_repeated: bool, sizes: keys.EpochSizes, unsized: set[Node] | None) -> bool:
    """Whether the n-th draws get the same key in all branches. `unsized=None` hides the size of each first level."""

    def numbering(way: _Way) -> Hashable:
        steps = []
        for depth, level in enumerate(way.levels):
            is_hidden = depth == 0 if unsized is None else level.node in unsized
            is_sized = level.node.op in stage_table.PER_ELEMENT and not is_hidden
            size = sizes.of(level.node.inputs[0]) if is_sized else None
            steps.append(_numbering(level, size, is_repeated and depth == 0, level.node is way.twin))
        return way.is_cached, tuple(steps)

    if unsized is None and any(level.repeats for ways in branches for way in ways for level in way.levels[:1]):
        return False  # Only epochs that the zip itself ends are sure to end together.
    return len({frozenset(map(numbering, ways)) for ways in branches}) == 1


def _numbering(level: _Level, size: int | None, is_repeated: bool, is_reshuffle: bool) -> Hashable:
    """Returns a value that is equal for two levels if `keys.Context` gives their n-th elements the same key."""
    if not (level.repeats or is_repeated or is_reshuffle):
        return "by position", None
    counts = [count or -1 for count in (level.repeats if is_repeated else level.repeats[1:])]
    if min(counts, default=1) < 0 or (level.has_cut_epochs and size is not None):
        return "irregular", size, tuple(counts)
    epochs = math.prod(counts) if is_repeated else None  # Those in one epoch of the zip.
    return ("by epoch", epochs) if size is None else ("by position", epochs and epochs * size)


class _Ways:
    """Finds the ways from a node back to the random nodes that it depends on."""

    def __init__(self, program: ProgramIndex, random: Iterable[Node]) -> None:
        self._program, self._random = program, set(random)
        self._found: dict[Node, frozenset[_Way]] = {}

    def behind(self, last: Node) -> frozenset[_Way]:
        for node in topological_order([last], lambda node: node in self._found):
            if node not in self._found:
                self._found[node] = frozenset(self._of(node))
        return self._found[last]

    def _of(self, node: Node) -> Iterable[_Way]:
        captured = ops.input_positions(node.definition, "other_arguments")
        bodies = [self._program.bodies[name] for name in self._program.called_by(node)]
        inside = {way for body in bodies for result in body.results for way in self.behind(result)}
        ways: set[_Way] = set()
        for position, source in enumerate(node.inputs):
            (inside if position in captured and source.is_stage else ways).update(self._found[source])
        runs_once = node.op in ops.CALLS or node.op in ops.BRANCHES or node.op in self._program.library
        ways |= inside if runs_once else {dataclasses.replace(w, levels=(_Level(node), *w.levels)) for w in inside}
        if node in self._random:
            ways.add(_Way(node, (_Level(node),) if node.is_stage else ()))
        return [_after(node, way) if way.levels and not way.is_cached else way for way in ways]


def _after(stage: Node, way: _Way) -> _Way:
    """Returns the way as it looks from one stage later."""
    first = way.levels[0]
    if stage.op in stage_table.STORING:
        return dataclasses.replace(way, is_cached=True)
    if stage.op in _CUTTING:
        first = first._replace(is_cut=True)
    elif stage.op in stage_table.REPEATING:
        count = integers.known(stage.inputs[ops.input_positions(stage.definition, "count")[0]])
        first = first._replace(repeats=(count, *first.repeats), has_cut_epochs=first.is_cut)
    return dataclasses.replace(way, levels=(first, *way.levels[1:]))
