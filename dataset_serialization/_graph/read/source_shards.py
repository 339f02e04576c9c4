"""Cuts a pipeline between workers as early as its examples allow, for `shard_by="source"`.

    before:  files.shuffle(n).interleave(read).shuffle(1000).batch(32)
    after:   files.shard(workers, index).shuffle(n).interleave(read).shuffle(1000).batch(32)

The *cut* is that `shard`. A pipeline with several branches has one in each. It passes only the stages that treat each
example alike wherever it stands, so that the workers together still give every example exactly once.
"""

import dataclasses
from collections.abc import Generator, Hashable
from typing import Any

from dataset_serialization._graph.analysis import effects, file_names, randomness
from dataset_serialization._graph.analysis.sizes import Sizes, is_endless
from dataset_serialization._graph.ir import build, functions, integers, ops, pseudo_stages, row_sources, stage_table
from dataset_serialization._graph.ir.passes import recurse
from dataset_serialization._graph.ir.pipeline import Node, constant, topological_order
from dataset_serialization._graph.ir.program_index import ProgramIndex
from dataset_serialization._graph.ir.stage_table import Gives
from dataset_serialization._graph.read.seeding import keys
from dataset_serialization._graph.read.seeding.plan import Plan

_EACH_ALONE = stage_table.MAPS | stage_table.PARSE_EXAMPLE | stage_table.TUNING | stage_table.CACHE
_BY_VALUE = stage_table.giving(Gives.SOME_BY_VALUE) - stage_table.UNIQUE
_GROUPING = stage_table.BATCHING | stage_table.GROUP_BY_WINDOW | stage_table.REBATCH
_SPREADING = stage_table.FLATTENING | stage_table.UNBATCH
_PASSED = _EACH_ALONE | _BY_VALUE | _GROUPING | _SPREADING | stage_table.SHUFFLING | stage_table.REPEATING
_PASSED |= stage_table.ASSERT_CARDINALITY | stage_table.CONCATENATE | stage_table.CHOOSE | stage_table.ZIP
_KEEPING_EXAMPLES = stage_table.UNCHANGED | stage_table.ONE_EACH | stage_table.BATCHING | stage_table.ZIP


@dataclasses.dataclass(frozen=True)
class _Share:
    """One worker's share of a stage.

    Attributes:
        stage: gives that share.
        parts: how many distinct things are dealt out to the workers, if that is known.
        may_group: whether neighbouring examples are unrelated, or whole files were dealt out.
    """

    stage: Node
    parts: int | None
    may_group: bool


_Steps = Generator[Any, Any, _Share]


def cut(program: ProgramIndex, index: int, workers: int) -> Node:
    """Returns a stage that gives the share of worker `index`. It adds functions, and changes no node."""
    return recurse(_Cutter(program, index, workers).share_of(program.pipeline.root)).stage


def after_cuts(program: ProgramIndex) -> set[Node]:
    """Returns the nodes, also those in functions, that run for one worker's share alone."""
    common = topological_order(filter(pseudo_stages.is_cut, program.top_level))
    return set(program.nodes).difference(common, program.inside(common))


class _Cutter:
    """Walks from the last stage toward the source, until it meets one that the cut must not pass."""

    def __init__(self, program: ProgramIndex, index: int, workers: int) -> None:
        self._program, self._index, self._workers = program, index, workers
        self._sizes = Sizes()
        self._shares: dict[Node, _Share] = {}
        plan = Plan(program, keys.Rules())
        # What these give an example depends on its position: they count, or draw the numbers that decide a split.
        counting = {node for node in program.owners if node.op in ops.MUTATIONS and node not in plan.states}
        self._by_position = program.with_callers(counting | plan.kept)

    def share_of(self, node: Node) -> _Steps:
        """Returns the worker's share of a stage. A stage that two branches read is cut once."""
        if node not in self._shares:
            self._shares[node] = (yield self._passing(node)) if self._may_pass(node) else self._cut_after(node)
        return self._shares[node]

    def _may_pass(self, node: Node) -> bool:
        if node.op not in _PASSED or node in self._by_position or row_sources.has_batches(node):
            return False
        if not all(source.is_stage for source in build.dataset_inputs(node)):
            return False
        if node.op in stage_table.CACHE:
            return file_names.is_memory_cache(node)
        if node.op in stage_table.MAPS or node.op in stage_table.MAP_AND_BATCH:
            return node.attr("preserve_cardinality").b  # Otherwise its function can end the dataset.
        if node.op in stage_table.CHOOSE:
            selector, *branches = (is_endless(source, self._program) for source in build.dataset_inputs(node))
            return selector and (all(branches) or not node.attr("stop_on_empty_dataset").b)
        return node.op not in stage_table.ZIP or self._arrangement(node) is not None

    def _passing(self, node: Node) -> _Steps:
        """Returns the share of a stage that the cut may pass, unless it is better left after it."""
        positions = build.dataset_positions(node)[node.op in stage_table.CHOOSE :]
        inputs, shares = list(node.inputs), []
        for position in positions:
            shares.append((yield self.share_of(inputs[position])))
            inputs[position] = shares[-1].stage
        counts = [share.parts for share in shares if share.parts is not None]
        parts = max(counts) if len(counts) == len(shares) else None
        may_group = all(share.may_group for share in shares) or self._mixes(node)
        # Inside a function, a list of unknown length is nearly always the one file that the function was given.
        is_scarce = node in self._program.owners if parts is None else parts < self._workers

        if node.op in stage_table.ASSERT_CARDINALITY:  # A share has another size.
            return shares[0]
        if node.op in _GROUPING and not may_group:
            return self._cut_after(node)
        if is_scarce and node.op in _SPREADING:
            return (yield self._cut_inside(node))
        if is_scarce and node.op in stage_table.REPEAT and not self._draws(node):
            return dataclasses.replace(self._cut_after(node), parts=parts)
        if node.op in stage_table.CHOOSE:
            [inputs[0]] = build.rewritten([inputs[0]], self._with_own_seeds)
        may_group |= node.op in stage_table.FLATTENING and self._reads_files(node)
        return _Share(self._with_own_seeds(build.changed(node, inputs)), parts, may_group)

    def _cut_after(self, node: Node) -> _Share:
        if files := self._own_files(node):
            return files
        if node in self._program.owners:
            stage = build.after(node, stage_table.SHARD.op, self._workers, self._index)
        else:
            stage = pseudo_stages.cut(node, self._workers, self._index)
        return _Share(stage, self._sizes.certain(node), self._is_mixed(node))

    def _own_files(self, node: Node) -> _Share | None:
        """Returns a reader of records, such as `CsvDataset`, over the worker's files, if there is one for each."""
        if node.op not in stage_table.READING_RECORDS:
            return None
        way = [node]
        while way[-1].inputs[0].op in self._program.library:  # The package's functions that change a path.
            way.append(way[-1].inputs[0])
        names = way[-1].inputs[0]
        if names.op != "Const" or names.tensor().shape.rank != 1 or len(names.tensor()) < self._workers:
            return None
        stage = constant(names.tensor()[self._index :: self._workers])
        for step in reversed(way):
            stage = build.with_input(step, stage)
        return _Share(stage, len(names.tensor()), may_group=True)

    def _cut_inside(self, node: Node) -> _Steps:
        """Cuts the records of each file, as there are fewer files than workers.

        Every worker then needs the same files, in any order, and the same records from each.
        """
        program = self._program
        if node.op not in stage_table.FLATTENING or not self._only_rearranges_source(node.inputs[0]):
            return self._cut_after(node)
        [name] = program.called_by(node)
        body = program.bodies[name]
        result = functions.without_identity(body.results[0])
        if not result.is_stage or any(map(self._draws, node.inputs[1:])):
            return self._cut_after(node)
        share = yield self.share_of(result)
        known = set(body.nodes)
        before_cut = [source for source in topological_order([share.stage]) if source in known]
        if any(map(self._draws, before_cut)):
            return self._cut_after(node)
        function = program.library[name]
        own = functions.add(program.library, name, body.arguments, [share.stage], program.effects[name], function)
        return _Share(build.changed(node, node.inputs, f=build.function_attr(own)), None, share.may_group)

    def _only_rearranges_source(self, node: Node) -> bool:
        """Whether the stage gives the same elements under any seed, if perhaps in another order."""
        while node.op in stage_table.SHUFFLING or node.op in stage_table.REPEAT or node.op in stage_table.TUNING:
            node = node.inputs[0]
        return not self._draws(node)

    def _draws(self, last: Node) -> bool:
        """Whether anything random, or anything that keeps state, leads to the node."""
        nodes = topological_order([last])
        nodes += self._program.inside(nodes)
        return any(randomness.is_random(node.op) or effects.keeps_state(node) for node in nodes)

    def _reads_files(self, stage: Node) -> bool:
        return any(node.op in ops.PATH_INPUTS for node in self._program.inside([stage]))

    def _mixes(self, stage: Node) -> bool:
        """Whether the stage parts neighbouring examples."""
        return stage.op in stage_table.CHOOSE or (
            stage.op in stage_table.SHUFFLING and stage.scalar("buffer_size") != 1
        )

    def _is_mixed(self, node: Node) -> bool:
        """Whether the stage's own elements were shuffled or mixed, and not only the files that they came from."""
        while not self._mixes(node):
            if node.op not in _KEEPING_EXAMPLES or node.op in stage_table.CONCATENATE or node.op in stage_table.SCAN:
                return False
            node = node.inputs[0]
        return True

    def _arrangement(self, node: Node) -> Hashable:
        """Returns a value that is equal for two branches if they arrange equally many rows alike, or else None.

        Such branches, as of images and their labels, stay in step when each is cut at its source.
        """
        steps: list[tuple[Any, ...]] = []
        while node.op not in stage_table.ZIP and build.dataset_inputs(node):
            if not self._may_pass(node):
                return None
            if node.op in stage_table.SHUFFLE and not randomness.is_unseeded(node):
                steps.append((node.scalar("buffer_size"), *randomness.seeds(node), randomness.draws_anew(node)))
            elif node.op in stage_table.REPEAT:
                steps.append((node.scalar("count"),))
            elif node.op in stage_table.PLAIN_BATCHES:
                steps.append((build.batch_size(node), build.drops_remainder(node)))
            elif node.op not in _EACH_ALONE:
                return None
            node = node.inputs[0]
        if node.op in stage_table.ZIP:
            branches = {self._arrangement(source) for source in node.inputs}
            first = branches.pop() if len(branches) == 1 else None
        else:
            size = self._sizes.certain(node)
            first = size if size is not None and size >= self._workers else None
        if first is None or any(None in step for step in steps):
            return None
        return (first, *steps) if steps else first

    def _with_own_seeds(self, stage: Node) -> Node:
        """Gives a stage that draws only once, such as a mixture's chooser, other numbers on each worker."""
        if stage.op not in randomness.SEEDED_STAGES or randomness.draws_anew(stage) or randomness.is_unseeded(stage):
            return stage
        copy = build.changed(stage, stage.inputs)
        seed2: Any = stage.input("seed2")
        copy.set_input("seed2", integers.node_of(integers.add(integers.of(seed2), keys.salt_of_worker(self._index))))
        return copy
