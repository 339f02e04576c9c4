"""Rebuilds a pipeline so that each random value follows from a seed, the pass and the element's position.

    before:  rows.shuffle(n).map(lambda x: x + normal())
    after:   zip(rows.shuffle(n, seed), keys).map(lambda x, key: x + stateless_normal(key, salt))

A stage whose function is random is zipped with a count, which gives each element a key for stateless ops. A reshuffle
gets its seeds from the pass and the epoch. Each op or stage adds a salt of its own, and those that agreed share one.
"""

import collections
import dataclasses
import itertools
from collections.abc import Generator, Iterable
from typing import Any

import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.analysis.sizes import Sizes
from dataset_serialization._graph.ir import (
    build,
    functions,
    handles,
    integers,
    layouts,
    ops,
    pseudo_stages,
    stage_table,
)
from dataset_serialization._graph.ir.integers import Int
from dataset_serialization._graph.ir.passes import Steps, recurse
from dataset_serialization._graph.ir.pipeline import Node, function_references, make, topological_order
from dataset_serialization._graph.ir.program_index import LOOPS, ProgramIndex, captured_input
from dataset_serialization._graph.read import lowering
from dataset_serialization._graph.read.seeding import keys, stateless_ops, twins
from dataset_serialization._graph.read.seeding.keys import Context
from dataset_serialization._graph.read.seeding.plan import Plan, check_replayable
from dataset_serialization._tensorflow import protos, variants
from dataset_serialization._tensorflow import stages as tensorflow_stages

_INT64 = tf.int64.as_datatype_enum
_READING_TO_END = stage_table.having(stage_table.Fact.READS_TO_END)
_HOLDING_DATASETS = ("Pack", "Identity")


@dataclasses.dataclass
class _Frame:
    """The pipeline itself, or one call of a function.

    Attributes:
        live: the nodes that have to be rebuilt.
        calls: how often the sender had called the function before, if that is known.
        imported: arguments that are random datasets. The function builds them itself, from the caller's nodes.
        outer, captured: for the caller's nodes as seen from such a function: its frame, and the new arguments.
    """

    live: set[Node]
    context: Context
    calls: Node | None = None
    imported: dict[Node, tuple["_Frame", Node]] = dataclasses.field(default_factory=dict)
    outer: "_Frame | None" = None
    captured: dict[Node, Node] = dataclasses.field(default_factory=dict)
    done: dict[Node, Node] = dataclasses.field(default_factory=dict)

    def seen_from(self, captured: dict[Node, Node]) -> "_Frame":
        """Returns this frame as a function sees it, which has to capture its nodes."""
        imported = {argument: (frame.seen_from(captured), node) for argument, (frame, node) in self.imported.items()}
        return _Frame(self.live, self.context, imported=imported, outer=self, captured=captured)


@dataclasses.dataclass
class _Function:
    """A function's nodes, rebuilt. `key`, `calls` and `shared` are arguments only where the caller adds them."""

    name: str
    arguments: list[Node]
    results: list[Node]
    effects: list[Node]
    key: Node
    calls: Node
    shared: Node

    def uses(self, argument: Node) -> bool:
        return argument in topological_order([*self.results, *self.effects])


def seeded(program: ProgramIndex, seed: Int, rules: keys.Rules, worker: int = 0, only: set[Node] | None = None) -> Node:
    """Returns the new last stage. It adds functions to the library, and changes no node.

    Args:
        worker: see `keys.Context`.
        only: if given, only those of these nodes that the sender seeded get new values.
    """
    plan = Plan(program, rules)
    if only is None:
        check_replayable(program)
    else:
        plan.limit_to(only)
    return _Seeder(program, plan, rules).pipeline(seed, worker)


class _Seeder:
    """Rebuilds the random nodes, and those that they lead to. Its methods are generators that `recurse` runs."""

    def __init__(self, program: ProgramIndex, plan: Plan, rules: keys.Rules) -> None:
        self._program, self._plan, self._rules, self._library = program, plan, rules, program.library
        self._exact = {node for node in plan.kept if stateless_ops.can_repeat_exactly(node)}
        self._drawing = plan.reseeded | self._exact
        self._random = program.with_callers(self._drawing)
        self._sizes, self._epoch_sizes = Sizes(), keys.EpochSizes()
        self._remedies = twins.remedies(program, plan, self._epoch_sizes) if rules.version >= 2 else twins.Remedies()
        self._sharing = program.with_callers(set(self._remedies.self_counting))
        self._serial = itertools.count()
        self._uses: collections.Counter[Node] = collections.Counter()
        self._self_counting: set[Node] = set()

    def pipeline(self, seed: Int, worker: int) -> Node:
        """Returns the rebuilt last stage."""
        # A twin behind a cache has the same values in every pass, so the others must have them too.
        has_cache = any(node.op in stage_table.STORING for node in self._program.nodes)
        root = self._program.pipeline.root
        context = Context(seed, seed, None, seed if has_cache else None, counts_calls=True, worker=worker)
        frame = _Frame(self._live(self._program.top_level, ()), context)
        self._self_counting = self._find_self_counting(root, frame.live)
        return recurse(self._dataset(root, frame, context))

    def _live(self, nodes: Iterable[Node], arguments: Iterable[Node]) -> set[Node]:
        live = set(arguments)
        for node in topological_order(nodes):
            if node in self._random or not (live.isdisjoint(node.inputs) and live.isdisjoint(node.controls)):
                live.add(node)
        return live

    def _find_self_counting(self, root: Node, live: set[Node]) -> set[Node]:
        """Returns the reshuffles that need only new seeds, as their own epochs are the passes."""
        opened_once, others = {root}, []
        for node in reversed(self._program.top_level):
            if node in opened_once and node.op in stage_table.OPENING_ONCE:
                opened_once.update(build.dataset_inputs(node))
            elif node not in opened_once or not live.isdisjoint(node.inputs):
                others.append(node)
        opened_once.difference_update(topological_order(others))
        return {stage for stage in opened_once & self._drawing if opened_once.issuperset(self._twins(stage))}

    def _twins(self, stage: Node) -> list[Node]:
        """Returns the other stages that have the same seeds."""
        if randomness.is_unseeded(stage):
            return []
        others = (node for node in self._drawing if node.is_stage and node is not stage)
        return [node for node in others if randomness.seeds(node) == randomness.seeds(stage)]

    def _value(self, node: Node, frame: _Frame) -> Steps:
        """Rebuilds a node once for its frame."""
        if frame.outer is not None:
            outer = yield self._value(node, frame.outer)
            if functions.is_literal(outer):
                return outer
            return frame.captured.setdefault(outer, functions.argument(functions.output_type(outer, self._library)))
        if node not in frame.live:
            return node
        if node not in frame.done:
            once = frame.context.once
            if node.is_stage or node in frame.imported:  # Whoever gets it may open it any number of times.
                frame.done[node] = yield self._dataset(node, frame, Context(once, once, None, frame.context.shared))
            else:
                frame.done[node] = yield self._op(node, frame, integers.node_of(once), frame.context.shared)
        return frame.done[node]

    def _dataset(self, node: Node, frame: _Frame, context: Context) -> Steps:
        """Rebuilds a stage once for each way to it, as each branch draws values of its own."""
        if node in frame.imported:
            outer_frame, outer = frame.imported[node]
            return (yield self._dataset(outer, outer_frame, context))
        if node not in frame.live or not (node.is_stage or self._only_builds_datasets(node)):
            return (yield self._value(node, frame))
        if node.op in _HOLDING_DATASETS:
            return (yield self._copy(node, frame, context, range(len(node.inputs))))
        lacks_shared_key = bool(self._sharing) and context.shared is None
        if context.base is None and (lacks_shared_key or not self._needs_no_pass(node, frame)):
            draw = pseudo_stages.variable()
            base = context.key_of_pass(draw)
            shared = base if context.shared is None else context.shared
            body = yield self._dataset(node, frame, context.with_(base=base, shared=shared))
            return self._in_pass(node, body, draw, context)
        if not node.is_stage:
            return (yield self._op(node, frame, keys.inner_key(context.first_key()), context.shared, True))
        if node.op in stage_table.REPEAT and not context.by_index:
            return (yield self._repeat(node, frame, context))
        if node.op in stage_table.SHUFFLE_AND_REPEAT and randomness.draws_anew(node):
            return (yield self._repeat(self._unfused(node, frame), frame, context))
        return (yield self._stage(node, frame, context))

    def _only_builds_datasets(self, node: Node) -> bool:
        if node.op in _HOLDING_DATASETS:
            return node.attr("T").type == ops.VARIANT
        is_call = node.op in ops.CALLS or node.op in ops.BRANCHES
        if not (is_call and node.attr("Tout").list.type == [ops.VARIANT]):
            return False
        inside = self._program.inside([node])
        return any(inner.is_stage for inner in inside) and not any(inner.op in ops.MUTATIONS for inner in inside)

    def _needs_no_pass(self, node: Node, frame: _Frame) -> bool:
        """Whether the stage can be built once for all passes."""
        if node.op in stage_table.OPENING_ONCE:
            # Only a stage declares the tensors that a `PASS` around it would yield.
            return all(source.is_stage or source not in frame.live for source in build.dataset_inputs(node))
        if node.op in stage_table.STORING:
            return True
        if node not in self._drawing or node.op in stage_table.SHUFFLE_AND_REPEAT or node.op in stage_table.SAMPLING:
            return False
        if node in self._sharing:
            return False
        return frame.live.isdisjoint(node.inputs) and (node in self._self_counting or not self._twins(node))

    def _in_pass(self, original: Node, body: Node, draw: Node, context: Context) -> Node:
        if body not in functions.dependents([body], draw):
            return self._with_size_of(original, body, body)
        return self._with_size_of(original, body, pseudo_stages.each_pass(body, draw, context.seed))

    def _with_size_of(self, original: Node, body: Node, stage: Node) -> Node:
        size = self._sizes.reported(original)
        return pseudo_stages.counted(stage, pseudo_stages.cardinality(body) if size is None else size)

    def _copy(self, node: Node, frame: _Frame, context: Context, datasets: Iterable[int]) -> Steps:
        """Returns the node over new inputs, of which those at the positions `datasets` are built for `context`."""
        twin = build.changed(node, node.inputs)
        for position, source in enumerate(node.inputs):
            step = self._dataset(source, frame, context) if position in datasets else self._value(source, frame)
            twin.inputs[position] = yield step
        twin.controls = []
        for control in node.controls if frame.outer is None else ():
            twin.controls.append((yield self._value(control, frame)))
        return twin

    def _unfused(self, fused: Node, frame: _Frame) -> Node:
        inputs = [*fused.inputs[:4], make(tensorflow_stages.NEW_SEED_GENERATOR)]
        shuffle = build.changed(fused, inputs, stage_table.SHUFFLE.op)
        self._drawing.add(shuffle)
        frame.live.add(shuffle)
        if fused in self._sharing:
            self._sharing.add(shuffle)
        return build.after(shuffle, stage_table.REPEAT.op, fused.inputs[4])

    def _repeat(self, node: Node, frame: _Frame, context: Context) -> Steps:
        """Rebuilds a `repeat`, so that each of its epochs gets keys of its own."""
        source, count = node.inputs[0], integers.known(node.inputs[1])
        may_spin = (count is None or count < 0) and not self._epoch_sizes.of(source)
        if (
            may_spin
            and source.op in stage_table.SHUFFLE
            and self._needs_no_pass(source, frame)
            and not self._twins(source)
        ):
            # A reshuffle right before a `repeat` counts the epochs itself, which is faster than watching for an end.
            own_epochs = Context(context.once, keys.inner_key(context.first_key()))
            return (yield self._copy(node, frame, own_epochs, [0]))
        epoch = pseudo_stages.variable()
        twin = yield self._copy(node, frame, context.in_epoch(epoch, count), [0])
        if twin not in functions.dependents([twin], epoch):
            return twin
        body = twin.inputs[0]
        if not layouts.flat_layout(body):  # A function returns it.
            body = build.changed(twin, [body, integers.node_of(build.INFINITE)], stage_table.TAKE.op)
        epochs = pseudo_stages.each_epoch(body, twin.inputs[1], epoch, ends_if_empty=may_spin)
        epochs.controls = twin.controls
        return epochs

    def _stage(self, node: Node, frame: _Frame, context: Context) -> Steps:
        """Rebuilds any other stage."""
        inner = context
        if node.op in stage_table.STORING:
            inner = context.same_in_every_pass()
        elif node.op in stage_table.GLOBAL_SHUFFLE:
            inner = context.with_(by_index=True, counts_calls=False)
        elif node.op in stage_table.IGNORE_ERRORS or (context.is_repeated and node.op not in _READING_TO_END):
            inner = context.with_(counts_calls=False)
        if pseudo_stages.is_cut(node):
            inner = inner.with_(worker=0)
        if node.op in stage_table.PER_ELEMENT:
            twin = yield self._per_element(node, frame, context, inner)
            return twin
        datasets = build.dataset_positions(node)
        if node.op in stage_table.FROM_CONSTANTS:  # Its elements may be datasets.
            datasets = list(range(len(node.inputs)))
        twin = yield self._copy(node, frame, inner, datasets)
        if node in self._drawing:
            return self._with_seeds(node, twin, context)
        if node in self._random:
            twin = yield self._counting_calls(node, twin, context.first_key())
        if node.op in stage_table.STORING and context.base is None:
            twin.inputs[0] = self._with_size_of(node.inputs[0], twin.inputs[0], twin.inputs[0])
        return twin

    def _with_seeds(self, node: Node, twin: Node, context: Context) -> Node:
        """Gives a random stage its seeds for this pass and epoch."""
        draws_anew = randomness.draws_anew(node)
        seeds = twins.seeds_as_given(node) if node in self._sharing else randomness.seeds(node)
        salt: Int
        if not draws_anew:
            salt = keys.salt_of_single_draw(node, self._program, self._rules)
        elif randomness.is_unseeded(node) or node.op == stage_table.SHUFFLE_WITHOUT_SEEDS:
            salt = self._new_salt()
        else:
            self._uses[node] += 1
            salt = keys.salt_of_reshuffle(seeds, self._uses[node])
            if None in seeds:
                salt = keys.mix(integers.add(twin.input("seed"), salt), twin.input("seed2"))  # type: ignore[arg-type]
        if node.op == stage_table.SHUFFLE_WITHOUT_SEEDS:
            unset = [integers.node_of(0), integers.node_of(0), make(tensorflow_stages.NEW_SEED_GENERATOR)]
            twin = build.changed(twin, [*twin.inputs[:2], *unset], stage_table.SHUFFLE.op)
        seed = context.own(context.seed) if context.base is None else context.first_key()
        if not draws_anew:
            seed = context.once
        if node in self._sharing and draws_anew:
            seed = context.with_(base=context.shared).first_key()
        twin.set_input("seed", integers.node_of(seed))
        twin.set_input("seed2", integers.node_of(salt))
        choice = randomness.SEEDED_STAGES[twin.op]
        return build.changed(twin, twin.inputs, **{choice: False}) if choice and context.base is not None else twin

    def _new_salt(self) -> int:
        return keys.salt_of_unseeded(next(self._serial))

    def _per_element(self, node: Node, frame: _Frame, context: Context, inner: Context) -> Steps:
        """Rebuilds a stage, or a `reduce`, that calls one function for each element. Its input is zipped with keys."""
        [name] = self._program.called_by(node)
        positions = ops.input_positions(node.definition, "other_arguments")
        arguments = self._program.bodies[name].arguments
        own_count = len(arguments) - len(positions)
        passed = {argument: node.inputs[at] for argument, at in zip(arguments[own_count:], positions, strict=True)}
        imported = {argument: source for argument, source in passed.items() if self._is_random_dataset(source, frame)}
        if node not in self._random and not imported:
            return (yield self._copy(node, frame, inner, [0]))
        if context.by_index:
            twin = yield self._copy(node, frame, inner, [0])
            return (yield self._counting_calls(node, twin, context.first_key()))
        size = self._epoch_sizes.of(node.inputs[0])
        counts_calls = context.counts_calls and (size is not None or not context.is_repeated)
        captured: dict[Node, Node] = {}
        outer = frame.seen_from(captured)
        imports = {argument: (outer, source) for argument, source in imported.items()}
        function = yield self._function(name, counts_calls, node.op in stage_table.FLATTENING, imports)
        kept = [source for argument, source in passed.items() if argument not in imported]
        without = build.changed(node, [*node.inputs[: positions.start], *kept, *node.inputs[positions.stop :]])
        twin = yield self._copy(without, frame, inner, [0])
        counts: dict[Node, Node] = {}
        if function.uses(function.key):
            counts[function.key] = self._keys(context, None if node in self._remedies.unsized else size)
        if self._sharing and function.uses(function.shared):
            captured[self._shared_key(node, context.shared, context.worker)] = function.shared
        if function.uses(function.calls):
            counts[function.calls] = pseudo_stages.counter(integers.multiply(context.epoch, size or 0))
        shared = [argument for argument in passed if argument not in imported] + list(captured.values())
        twin.inputs[positions.start + len(kept) : positions.start + len(kept)] = captured
        attr = "predicate" if node.op in stage_table.PREDICATES else "f"
        attrs = {
            attr: build.function_attr(self._add(function, [*arguments[:own_count], *counts, *shared])),
            "Targuments": [tf.as_dtype(argument.attr("dtype").type) for argument in shared],
        }
        if not counts:
            return build.changed(twin, twin.inputs, **attrs)
        flat = self._element_specs(node, name, own_count) + [build.NUMBER] * len(counts)
        source = build.stage(stage_table.ZIP.op, [twin.inputs[0], *counts.values()], flat, N=1 + len(counts))
        if node.op not in stage_table.PREDICATES:
            return build.changed(twin, [source, *twin.inputs[1:]], **attrs)
        twin = build.changed(twin, [source, *twin.inputs[1:]], **attrs, **variants.structure(flat))
        return build.first_tensors(twin, len(flat) - len(counts), self._library)

    def _is_random_dataset(self, node: Node, frame: _Frame) -> bool:
        if node not in frame.live:
            return False
        if node.op in _HOLDING_DATASETS:
            return any(self._is_random_dataset(source, frame) for source in node.inputs)
        return node.is_stage or node in frame.imported

    def _element_specs(self, stage: Node, function: str, own_count: int) -> list[tf.TensorSpec]:
        """Returns the specs of a stage's input.

        One that is an argument declares none, but the function has the types.
        """
        first = len(ops.input_positions(stage.definition, "initial_state"))
        types = [declared.type for declared in self._library[function].signature.input_arg[first:own_count]]
        declared = layouts.flat_specs(stage if stage.op in stage_table.PREDICATES else stage.inputs[0])
        return declared if stage.inputs[0].is_stage and declared else [tf.TensorSpec(None, dtype) for dtype in types]

    def _keys(self, context: Context, size: int | None) -> Node:
        if context.base is not None:
            return pseudo_stages.counter(context.first_key(size))
        draw = pseudo_stages.variable()
        counter = pseudo_stages.counter(context.own(context.key_of_pass(draw)))
        return pseudo_stages.counted(pseudo_stages.each_pass(counter, draw, context.seed), build.INFINITE)

    def _shared_key(self, node: Node, shared: Int | None, worker: int = 0) -> Node:
        """Returns the key of self-counting twins, to hand to a function. Raises if it cannot get to `node`."""
        if shared is None:
            raise SerializationError(
                f"A seed cannot replay {self._program.describe(node)}, since a random op in it would stop agreeing "
                "with the one that has the same seed in another input of a zip. Load it without seed, or ask the "
                "sender to zip first and draw once for both."
            )
        return make("Identity", [integers.node_of(integers.add(shared, worker))], T=tf.int64)

    def _counting_calls(self, node: Node, twin: Node, first_key: Int) -> Steps:
        """Gives each function a variable that counts its calls, where no key can come with the element."""
        known: Any = ops.signature(node.op)
        for attr in known.function_attrs:
            name, place = node.attr(attr).func.name, captured_input(node, attr)
            if self._random.isdisjoint(self._program.bodies[name].nodes if name else ()) or place is None:
                continue
            function = yield self._function(name)
            if function.uses(function.shared):
                self._shared_key(node, None)
            variable = functions.argument(ops.RESOURCE)
            step = make("AssignAddVariableOp", [variable, integers.node_of(1)], dtype=tf.int64)
            function.key.become(make("ReadVariableOp", [variable], dtype=tf.int64))
            function.key.controls = [step]
            function.effects.append(step)
            new_name = self._add(function, [*function.arguments, variable])
            self._library[new_name].signature.is_stateful = True
            inputs, end = list(twin.inputs), ops.input_positions(twin.definition, place[0]).stop
            inputs.insert(end, _new_counter(first_key))
            types = [*map(tf.as_dtype, twin.attr(place[1]).list.type), tf.resource]
            twin = build.changed(twin, inputs, **{attr: build.function_attr(new_name), place[1]: types})
        return twin

    def _function(
        self,
        name: str,
        counts_calls: bool = False,
        gives_dataset: bool = False,
        imported: dict[Node, tuple[_Frame, Node]] | None = None,
    ) -> Generator[Any, Any, _Function]:
        """Rebuilds a function's nodes for a key that its caller will pass."""
        body, (key, calls, shared) = self._program.bodies[name], map(functions.argument, [_INT64] * 3)
        live = self._live([*body.nodes, *body.results], imported or ())
        frame = _Frame(live, Context.of_call(key, shared), calls if counts_calls else None, imported or {})
        # In the body's order, which is that of the user's code, so that the draws of two layers with one seed pair up.
        for node in body.nodes:
            if node in self._plan.states:
                yield self._value(node, frame)
        results, effects = [], []
        for result in body.results:
            step = self._dataset(result, frame, frame.context) if gives_dataset else self._value(result, frame)
            results.append((yield step))
        for effect in self._program.effects[name]:
            if not (effect in self._drawing or (gives_dataset and self._only_builds_datasets(effect))):
                effects.append((yield self._value(effect, frame)))
        return _Function(name, list(body.arguments), results, effects, key, calls, shared)

    def _add(self, function: _Function, arguments: list[Node]) -> str:
        nodes = lowering.lowered([*function.results, *function.effects], self._library)
        if function.name in self._program.compiled:
            nodes = build.rewritten(nodes, stateless_ops.for_xla)
        results, effects = nodes[: len(function.results)], nodes[len(function.results) :]
        like = self._library[function.name]
        return functions.add(self._library, function.name, arguments, results, effects, like)

    def _op(self, node: Node, frame: _Frame, key: Node, shared: Int | None, gives_dataset: bool = False) -> Steps:
        """Rebuilds a node that is not a stage."""
        if node.op == stage_table.REDUCE:
            context = Context.of_call(key, shared)
            return (yield self._per_element(node, frame, context, context))
        passed = [
            at for at, source in enumerate(node.inputs) if gives_dataset and self._is_random_dataset(source, frame)
        ]
        twin = yield self._copy(node, frame, Context.of_call(key, shared), passed)
        if node in self._drawing:
            drawn = self._draw(node, twin, key, frame.calls, shared)
            drawn.controls = twin.controls
            return drawn
        if node not in self._random:
            return twin
        handed_on = [self._shared_key(node, shared)] if node in self._sharing else []
        if node.op in LOOPS:
            return (yield self._loop(node, twin, key, handed_on))
        if node.op in ops.CALLS or node.op in ops.BRANCHES or node.op in self._library:
            return (yield self._call(node, twin, key, frame.calls, handed_on, gives_dataset))
        return (yield self._counting_calls(node, twin, keys.inner_key(key)))

    def _draw(self, node: Node, twin: Node, key: Node, calls: Node | None, shared: Int | None) -> Node:
        """Returns the stateless form of a random op."""
        if node in self._exact:
            return twin if calls is None else stateless_ops.exact_twin(twin, calls)
        if node in self._plan.states:
            variable, first_value = self._plan.states[node]
            salt = keys.salt_of_state(first_value, self._uses[variable])
            self._uses[variable] += node.op != "ReadVariableOp"
        else:
            seeds = randomness.seeds(node)
            salt = self._new_salt() if seeds == (0, 0) else keys.salt_of_seeded_op(seeds)
        if node in self._sharing and shared is not None:
            key = keys.self_counted_key(shared, salt)
        if node in self._plan.states:
            return stateless_ops.in_place_of_state(twin, key, salt)
        if stateless_ops.has_twin(node.op):
            return stateless_ops.twin(twin, key, salt)
        return stateless_ops.among_streams(twin, key, salt, self._library)

    def _call(
        self, node: Node, twin: Node, key: Node, calls: Node | None, shared: list[Node], gives_dataset: bool
    ) -> Steps:
        """Passes the key on to a called function, or to each branch."""
        counts = [] if calls is None or node.op in ops.BRANCHES else [calls]
        added, names = [key, *counts, *shared], []
        for name in self._program.called_by(node):
            function = yield self._function(name, bool(counts), gives_dataset)
            own = [function.key, *[function.calls] * len(counts), *[function.shared] * len(shared)]
            names.append(self._add(function, [*function.arguments, *own]))
        if node.op in self._library:
            return build.changed(twin, [*twin.inputs, *added], names[0])
        types = [*map(tf.as_dtype, node.attr("Tin").list.type), *[tf.int64] * len(added)]
        return _calling(build.changed(twin, [*twin.inputs, *added], Tin=types), names)

    def _loop(self, node: Node, twin: Node, key: Node, shared: list[Node]) -> Steps:
        """Adds a loop variable that gives each iteration a key, and one for the `shared` key if there is one."""
        names = []
        for reference in function_references(node.definition):
            function = yield self._function(reference.name)
            unchanged = [function.shared] * len(shared)
            if reference.name == node.attr("body").func.name:
                function.results += [integers.node_of(integers.add(function.key, 1)), *unchanged]
            names.append(self._add(function, [*function.arguments, function.key, *unchanged]))
        added = [keys.first_key_of_loop(key), *shared]
        shapes = protos.AttrValue()
        shapes.CopyFrom(node.attr("output_shapes"))
        for _ in added if shapes.list.shape else ():
            shapes.list.shape.add()
        types = [*map(tf.as_dtype, node.attr("T").list.type), *[tf.int64] * len(added)]
        loop = _calling(build.changed(twin, [*twin.inputs, *added], T=types, output_shapes=shapes), names)
        loop.definition.attr.pop("_num_original_outputs", None)
        return loop


def _calling(caller: Node, names: list[str]) -> Node:
    for reference, name in zip(function_references(caller.definition), names, strict=True):
        reference.Clear()
        reference.name = name
    return caller


def _new_counter(start: Int) -> Node:
    first = integers.node_of(start)
    variable = make("VarHandleOp", dtype=tf.int64, shape=tf.TensorShape([]))
    handles.make_anonymous(variable)
    variable.controls = [first]  # So each pass has a variable of its own.
    ready = make("Identity", [variable], T=tf.resource)
    ready.controls = [make("AssignVariableOp", [variable, first], dtype=tf.int64)]
    return ready
