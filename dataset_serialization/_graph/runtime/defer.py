"""Defers pure one-to-one work until after the stages that only choose or order elements.

    before:  rows.shuffle(n).take(k)                       files.map(decode).shuffle(n).shard(8, 0)
    after:   range(n).shuffle(n).take(k).map(read_row)     files.shuffle(n).shard(8, 0).map(decode)

Such a stage never looks at an element, so the elements stay the same, and `build.over` can put it over any other input.
Two kinds of work are deferred. `RowsLast` defers the reading of mapped rows, just before a graph runs, so that a
shuffle holds only numbers. `maps_last` defers costly maps before `shard` or `skip` selects, so that they see only what
is wanted.
"""

import dataclasses
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.analysis.effects import Purity
from dataset_serialization._graph.analysis.sizes import Sizes, cardinality_of, is_endless
from dataset_serialization._graph.ir import build, functions, layouts, ops, pseudo_stages, row_sources, stage_table
from dataset_serialization._graph.ir.passes import recurse
from dataset_serialization._graph.ir.pipeline import ARGUMENT, Library, Node, copy_function, make, topological_order
from dataset_serialization._graph.ir.program_index import ProgramIndex
from dataset_serialization._graph.ir.row_sources import RowSource
from dataset_serialization._graph.runtime import mapped_arrays
from dataset_serialization._graph.runtime.lookups import Lookup
from dataset_serialization._tensorflow import protos, variants

CHOOSING = stage_table.CHOOSING | stage_table.ASSERT_CARDINALITY | pseudo_stages.PASSING_ELEMENTS
_ONE_BATCH_ATTR = "_makes_one_batch"
_SMALL_BYTES = 2**12


def _is_built(node: Node) -> bool:
    return node.built is not None


def has_rows_to_read(roots: Sequence[Node]) -> bool:
    """Whether the graph has mapped arrays or recorded batches that are not built yet."""
    nodes = topological_order(roots, _is_built)
    return any(mapped_arrays.is_mapped(node) or row_sources.has_batches(node) for node in nodes)


class RowsLast:
    """A copy of the graph behind `root`, with each read of a mapped row deferred as far as it can be.

    Recorded batches pass through here too, mapped or not, to be batched again so that they show their size. The nodes
    and the library that it is given do not change.

    Args:
        two_ways: whether the copy may hold the pseudo-stage `TWO_WAYS`.

    Attributes:
        nodes: for each node, the one that gives the same.
        lookups: for each stage whose elements are mapped rows, their numbers.
    """

    def __init__(self, root: Node, library: Library, two_ways: bool = False) -> None:
        self.library = Library(library)
        self.nodes: dict[Node, Node] = {}
        self.lookups: dict[Node, Lookup] = {}
        order = topological_order([root], _is_built)
        self._one_by_one = any(node.op in stage_table.GLOBAL_SHUFFLE for node in order)
        self._in_sight = _in_sight(order, lambda node: True)
        kept = _in_sight(order, lambda node: node.op not in stage_table.STORING | stage_table.SHUFFLING)
        self._may_go_two_ways = kept if two_ways else set()
        for node in order:
            self.nodes[node] = self._new(node) if (node.inputs or node.controls) and not _is_built(node) else node
        mapped_arrays.gather_without_copying(order, self.library)

    def _new(self, node: Node) -> Node:
        """Returns the node that gives the same as `node`, over the new inputs."""
        copy = node.copy()
        copy.inputs = [self.nodes[source] for source in node.inputs]
        copy.controls = [self.nodes[source] for source in node.controls]
        source = None if node.controls else RowSource.read_by(copy)
        is_mapped = source is not None and any(map(mapped_arrays.is_mapped, source.constants))
        if source is not None and (is_mapped or source.batches):
            numbers = copy.inputs[0] if node.op in stage_table.MAP else build.numbers(0, source.count)
            if is_mapped:
                self.lookups[node] = Lookup(source, numbers)
            return Lookup(source, numbers).stage(self.library, self._one_by_one)
        before = self.lookups.get(node.inputs[0]) if node.inputs else None
        if before and node.op in stage_table.PREFETCH:  # It stays after the read, unless a later stage passes both.
            self.lookups[node] = before
        if before and node.op in stage_table.PLAIN_BATCHES and not self._one_by_one:
            return self._batches(node, copy, before)
        if before is None or node.op not in CHOOSING or is_unseeded_fixed_shuffle(node):
            return mapped_arrays.read_in_place(copy, self.library)
        lookup = Lookup(before.source, build.over(copy, before.numbers))
        # Where the numbers would hide the batch size, the stage itself runs over the batches.
        if not (lookup.hides_batch_size and node.op in stage_table.SHUFFLING):
            self.lookups[node] = lookup
        return copy if lookup.hides_batch_size else lookup.stage(self.library, self._one_by_one)

    def _batches(self, node: Node, plain: Node, rows: Lookup) -> Node:
        """Reads each batch with one gather. That hides the batch size, so the `plain` stage stays where it is seen."""
        is_seen = node in self._in_sight and not build.drops_remainder(node)
        if is_seen and node not in self._may_go_two_ways:
            return plain
        quick = rows.batches(plain, self.library)
        return plain if quick is None else pseudo_stages.two_ways(plain, quick) if is_seen else quick


def _in_sight(order: list[Node], may_pass: Callable[[Node], bool]) -> set[Node]:
    """Returns the stages whose batch size is that of the last one, through stages for which `may_pass` holds."""
    found = {order[-1]}
    for node in reversed(order):
        if node in found and pseudo_stages.shows_batch_size_of_input(node) and may_pass(node):
            found.update(build.dataset_inputs(node))
    return found


def is_unseeded_fixed_shuffle(stage: Node) -> bool:
    """Whether the stage is `shuffle(reshuffle_each_iteration=False)` with no seed.

    It stays on the elements, so that a later write can read the seeds that it drew.
    """
    is_fixed = stage.op in stage_table.SHUFFLING and not stage.attr("reshuffle_each_iteration").b
    return is_fixed and (stage.scalar("seed"), stage.scalar("seed2")) == (0, 0)


@dataclasses.dataclass(frozen=True)
class _Deferred:
    """A stage, as a `stream` with as many elements and the `steps` that are still to be applied to each.

    A step is a stage whose first input is yet to be replaced.
    """

    stream: Node
    steps: tuple[Node, ...] = ()

    def finished(self) -> Node:
        """Returns the stream with every step applied."""
        stage = self.stream
        for step in self.steps:
            stage = build.with_input(step, stage)
        return stage


_Steps = Generator[Any, Any, _Deferred]


def maps_last(program: ProgramIndex, stage: Node) -> Node:
    """Returns a stage with the same elements, whose costly maps follow the stages at which a selection would stop."""
    return recurse(_MapMover(program, stage).deferred(stage, is_blocked=False)).stream


def makes_one_batch(stage: Node) -> bool:
    """Whether the stage is a `flat_map` from `maps_last`, which gives one batch for each element of its input."""
    return stage.attr(_ONE_BATCH_ATTR).b


class _MapMover:
    """Walks from a stage toward the source, and brings back the maps that it can.

    It stops at any stage that it does not list. One of those is `ignore_errors`, for which a map's errors choose.
    """

    def __init__(self, program: ProgramIndex, last: Node) -> None:
        self._program, self._library = program, program.library
        self._purity, self._sizes = Purity(program), Sizes()
        self._costly: set[Node] = set()
        self._has_hidden_size = False  # The step that `_batches` makes is a `flat_map`, whose size is unknown.
        # A parallel map reads ahead. After a `repeat` it could start an epoch, and so change the order of later passes.
        scoped = pseudo_stages.in_scope(program.top_level)
        lasting = {node for node in program.top_level if node not in scoped and randomness.has_epochs(node)}
        self._counting_epochs = set() if is_endless(last, program) else program.after(lasting)

    def deferred(self, node: Node, is_blocked: bool) -> _Steps:
        """Returns the stage with its maps pending if `is_blocked`, which says that a selection stops at a later one."""
        result = yield self._with_maps_pending(node, is_blocked)
        if is_blocked:
            return result
        stage = result.finished()
        sizes = self._sizes.reported(stage), self._sizes.reported(node)
        if self._has_hidden_size and stage is not node and (None in sizes or sizes[0] != sizes[1]):
            stage = pseudo_stages.counted(stage, cardinality_of(node), reads_to_end=True)
        return _Deferred(stage)

    def _with_maps_pending(self, node: Node, is_blocked: bool) -> _Steps:
        """Returns the stage as a stream and the maps that can wait."""
        sources = build.dataset_inputs(node)
        is_declared = all(pseudo_stages.is_stage(one) and layouts.flat_layout(one) for one in (node, *sources))
        if (
            node.controls
            or self._program.uses[node] > 1
            or node in self._purity.impure
            or not (sources and is_declared)
        ):
            return _Deferred(node)
        if self._is_movable_map(node) or node.op in stage_table.PREFETCH:
            before = yield self.deferred(sources[0], is_blocked)
            self._costly.update([node] if self._program.works_hard(node) else [])
            if node.op in stage_table.PREFETCH and not before.steps:
                return _Deferred(build.with_input(node, before.stream))
            return _Deferred(before.stream, (*before.steps, node))
        if node.op in CHOOSING and node.op not in stage_table.GLOBAL_SHUFFLE:
            before = yield self.deferred(sources[0], is_blocked or self._stops_selection(node))
            if self._is_worth_moving(before) and self._may_pass(node, before):
                return _Deferred(build.over(node, before.stream), before.steps)
            return _Deferred(build.with_input(node, before.finished()))
        if node.op in stage_table.EVEN_BATCHES - stage_table.MAP_AND_BATCH:
            return self._batches(node, (yield self.deferred(sources[0], is_blocked)))
        if node.op in stage_table.ZIP:
            branches = []
            for source in sources:
                branches.append((yield self.deferred(source, is_blocked)))
            return self._zipped(node, branches)
        if node.op in stage_table.FLATTENING:
            return (yield self._out_of_function(node))
        return _Deferred(node)

    def _is_movable_map(self, node: Node) -> bool:
        is_map = node.op in stage_table.MAPS and node.attr("preserve_cardinality").b
        return is_map and row_sources.COLUMNS_ATTR not in node.definition.attr  # `RowsLast` moves that one.

    def _stops_selection(self, node: Node) -> bool:
        if node.op in pseudo_stages.REPEATS:
            return self._sizes.certain(node.inputs[0]) is None
        return node.op in stage_table.SHUFFLING or node.op in stage_table.SHARD

    def _is_worth_moving(self, pending: _Deferred) -> bool:
        return not self._costly.isdisjoint(pending.steps)

    def _may_pass(self, node: Node, before: _Deferred) -> bool:
        if node.op in stage_table.SHUFFLING and _bytes(before.stream) > max(_bytes(before.steps[-1]), _SMALL_BYTES):
            return False  # Its buffer would grow.
        if node.op in (pseudo_stages.PASS, pseudo_stages.EPOCHS):
            captured = topological_order(source for step in before.steps for source in step.inputs[1:])
            return all(source.op != pseudo_stages.VARIABLE for source in captured)
        if node in self._purity.reopening:
            # Right after a shuffle, tf.data would fuse the `repeat` with it, and use up fewer of its orders.
            is_beside_shuffle = node.op not in stage_table.REPEAT or node.inputs[0].op in stage_table.SHUFFLE
            return is_beside_shuffle and node not in self._counting_epochs
        return True

    def _batches(self, node: Node, rows: _Deferred) -> _Deferred:
        """Batches the stream as it is. One step then takes such a batch apart, maps its rows and batches the result."""
        flat = layouts.flat_specs(rows.stream)
        size, drops = build.batch_size(node), build.drops_remainder(node)
        can_stack = all(spec.shape.is_fully_defined() and spec.dtype not in (tf.variant, tf.resource) for spec in flat)
        if not (self._is_worth_moving(rows) and can_stack) or size is None or drops is None:
            return _Deferred(build.with_input(node, rows.finished()))
        stream = build.batched(rows.stream, size, drops)
        batch = build.arguments_for(stream)
        inner = _Deferred(build.slices(batch, flat), (*map(self._in_parallel, rows.steps), node)).finished()
        step = build.flat_map(stream, batch, inner, "finish_batch", self._library)
        step.definition.attr[_ONE_BATCH_ATTR].b = self._has_hidden_size = True
        self._costly.add(step)
        return _Deferred(stream, (step,))

    def _zipped(self, node: Node, branches: list[_Deferred]) -> _Deferred:
        """Zips the streams. Each branch's steps then pass the tensors of the other branches through."""
        if not any(map(self._is_worth_moving, branches)):
            inputs = [branch.finished() for branch in branches]
            return _Deferred(node if inputs == node.inputs else build.changed(node, inputs))
        steps = []
        for position, branch in enumerate(branches):
            before = [spec for source in node.inputs[:position] for spec in layouts.flat_specs(source)]
            after = [spec for later in branches[position + 1 :] for spec in layouts.flat_specs(later.stream)]
            steps += [self._widened(step, before, after) for step in branch.steps]
        return _Deferred(build.zipped(*(branch.stream for branch in branches)), tuple(steps))

    def _out_of_function(self, node: Node) -> _Steps:
        """Takes the last maps out of the function of an `interleave` or a `flat_map`."""
        program = self._program
        [name] = program.called_by(node)
        body = program.bodies[name]
        inner = yield self.deferred(functions.without_identity(body.results[0]), is_blocked=True)
        if program.effects[name] or not self._is_worth_moving(inner):
            return _Deferred(node)
        # What a map captures from the function, such as its file's label, has to travel with each element.
        captured = dict.fromkeys(source for step in inner.steps for source in step.inputs[1:])
        outside = {source: found for source in captured if (found := self._outside(source, node))}
        carried = [source for source in captured if source not in outside]
        specs = [self._spec_of(source, node) for source in carried]
        is_setting = any(source in carried for step in inner.steps for source in _settings(step))
        if is_setting or any(spec.dtype in (tf.resource, tf.variant) for spec in specs):
            return _Deferred(node)

        stream, steps = inner.stream, list(inner.steps)
        if carried:
            stream = build.zipped(stream, build.endless(build.one_element(carried, specs)))
            steps = [
                self._widened(step, [], specs, {source: at for at, source in enumerate(carried)}) for step in steps
            ]
            steps.append(build.first_tensors(steps[-1], len(layouts.flat_layout(node)), self._library))
        steps = [self._like(step, [step.inputs[0], *(outside[one] for one in step.inputs[1:])]) for step in steps]
        if node.op in stage_table.PARALLEL_INTERLEAVE | stage_table.SLOPPY_INTERLEAVE:
            steps = list(map(self._in_parallel, steps))
        function = functions.add(self._library, name, body.arguments, [stream], like=self._library[name])
        declared = variants.structure(layouts.flat_specs(stream))
        return _Deferred(build.changed(node, node.inputs, f=build.function_attr(function), **declared), tuple(steps))

    def _outside(self, source: Node, caller: Node) -> Node | None:
        """Returns a node beside `caller` for a value in its function, if that is the same for every call."""
        source = functions.without_identity(source)
        if source.op == ARGUMENT:
            return self._program.passed_as(source, caller)
        return source if functions.is_literal(source) else None

    def _spec_of(self, source: Node, caller: Node) -> tf.TensorSpec:
        if source.op == ARGUMENT:
            return layouts.flat_specs(caller.inputs[0])[source.index]
        return tf.TensorSpec(None, functions.output_type(source, self._library))

    def _like(self, step: Node, inputs: list[Node], **attrs: Any) -> Node:
        copy = build.changed(step, inputs, **attrs)
        self._costly.update([copy] if step in self._costly else [])
        return copy

    def _in_parallel(self, step: Node) -> Node:
        if step not in self._costly:
            return step
        self._costly.add(parallel := build.in_parallel(step))
        return parallel

    def _widened(
        self,
        step: Node,
        before: Sequence[tf.TensorSpec],
        after: Sequence[tf.TensorSpec],
        carried: Mapping[Node, int] | None = None,
    ) -> Node:
        """Returns a step that also passes tensors through, `before` and `after` its own.

        `carried` has the captured tensors that it is now to take from among those `after`.
        """
        flat = [*before, *layouts.flat_specs(step), *after]
        if step.op in stage_table.PREFETCH:
            return self._like(step, step.inputs, **variants.structure(flat))
        function = copy_function(self._library[step.attr("f").func.name])
        body = functions.parse(function, self._library)
        first, last = ([functions.argument(spec.dtype.as_datatype_enum) for spec in side] for side in (before, after))
        positions = ops.input_positions(step.definition, "other_arguments")
        own = len(body.arguments) - len(positions)
        captured = []
        for argument, position in zip(body.arguments[own:], positions, strict=True):
            if carried and step.inputs[position] in carried:
                passed = last[carried[step.inputs[position]]]
                argument.become(make("Identity", [passed], T=tf.as_dtype(passed.attr("dtype").type)))
            else:
                captured.append((argument, step.inputs[position]))
        if makes_one_batch(step):
            sides = [[build.one_element(*side)] if side[0] else [] for side in ((first, before), (last, after))]
            branches = [*sides[0], body.results[0], *sides[1]]
            results = [build.stage(stage_table.ZIP.op, branches, flat, N=len(branches))]
        else:
            results = [*first, *body.results, *last]
            for index, spec in enumerate(before):
                output = protos.OpDef.ArgDef(name=f"passed_{len(flat)}_{index}", type=spec.dtype.as_datatype_enum)
                function.signature.output_arg.insert(index, output)
        arguments = [*first, *body.arguments[:own], *last, *(argument for argument, _ in captured)]
        effects = functions.effects_of(function, body)
        name = functions.add(self._library, function.signature.name, arguments, results, effects, function)
        inputs = [step.inputs[0], *(source for _, source in captured), *step.inputs[positions.stop :]]
        types = [tf.as_dtype(argument.attr("dtype").type) for argument, _ in captured]
        return self._like(step, inputs, f=build.function_attr(name), Targuments=types, **variants.structure(flat))


def _settings(step: Node) -> list[Node]:
    """Returns the inputs of a step that are neither its dataset nor captured, such as `num_parallel_calls`."""
    captured = ops.input_positions(step.definition, "other_arguments")
    return [source for position, source in enumerate(step.inputs) if position and position not in captured]


def _bytes(stage: Node) -> int:
    """Returns the size of an element, as far as its shapes tell it."""
    flat = (spec for spec in layouts.flat_specs(stage) if spec.dtype not in (tf.string, tf.variant))
    return sum((spec.shape.num_elements() or 0) * spec.dtype.size for spec in flat)
