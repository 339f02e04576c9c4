"""Decides which of a pipeline's randomness a seed replaces, and which keeps the sender's values."""

import collections

import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.analysis import dataflow, randomness, shared_draws
from dataset_serialization._graph.ir import build, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Node
from dataset_serialization._graph.ir.program_index import LOOPS, ProgramIndex
from dataset_serialization._graph.read.seeding import keys

# The ops of a `tf.random.Generator`.
GENERATOR_OPS = frozenset(op for op in ops.MUTATIONS if op.startswith(("Rng", "Stateful")))
_PASSING_HANDLES = ops.CALLS | ops.BRANCHES | LOOPS | {"Identity", "IdentityN"}
# The values of a seed depend on this set, so it stays without `parse_example`.
_KEEPING_POSITIONS = (stage_table.ONE_EACH | stage_table.ZIP) - stage_table.PARSE_EXAMPLE


class Plan:
    """Sorts a pipeline's random ops and stages into those that get the seed and those that do not.

    Attributes:
        kept: the seeded ops and stages that keep the sender's values, as they may decide which elements pass.
        states: for each op on a variable that only holds random state, the variable and its first value.
        reseeded: every op and stage that gets a seed, with the ops of `states`.
    """

    def __init__(self, program: ProgramIndex, rules: keys.Rules) -> None:
        self._program = program
        random = [node for node in program.nodes if is_drawing(node)]
        seeded = [node for node in random if not randomness.is_unseeded(node)]
        changes = [node for node in program.nodes if node.op in ops.MUTATIONS and node in program.owners]
        # Most pipelines have only reshuffles and unseeded ops, and need no analysis.
        is_open = changes or any(node in program.owners for node in seeded)
        follow = dataflow.Dataflow(program, hides_order=self._hides_order)
        self._deciding = follow.reached(follow.choices() if is_open else ())
        if is_open and rules.version >= 2:
            self._deciding = follow.reached([*follow.choices(), *self._hidden_choices()])
        self.kept = self._with_agreeing([node for node in seeded if self._may_decide(node)], seeded)
        self.states = self._random_states() if changes else {}
        self.reseeded = {node for node in random if node not in self.kept} | self.states.keys()

    def limit_to(self, nodes: set[Node]) -> None:
        """Leaves every random op and stage as it is, but for those among `nodes` that the sender seeded."""
        self.states = {node: state for node, state in self.states.items() if node in nodes}
        self.reseeded = {node for node in self.reseeded & nodes if not randomness.is_unseeded(node)}
        self.kept = set()

    def _hidden_choices(self) -> list[dataflow.Place]:
        """Returns what decides a split without a stage that chooses: a slice of a permutation, or a shuffle's seed."""
        cut = {node for node in self._deciding[dataflow.ORDER] if node.is_stage}
        seeds = [stage.input(name) for stage in cut if self._may_decide(stage) for name in ("seed", "seed2")]
        drawn: list[dataflow.Place] = [(seed, None, dataflow.VALUE) for seed in seeds if seed]
        return [*drawn, *shared_draws.permutations_that_are_cut(self._program, cut, keys.EpochSizes().of)]

    def _hides_order(self, stage: Node) -> bool:
        """Whether a `take` after the stage only bounds a run, as after a reshuffle or an endless `repeat`."""
        if stage.op in stage_table.REPEAT:
            return stage.scalar("count") == build.INFINITE
        return stage not in self._program.owners and randomness.draws_anew(stage)

    def _may_decide(self, node: Node) -> bool:
        if node.is_stage:
            # A function builds its shuffle anew for each call, so a seeded one gives the same order on every pass.
            return (
                node in self._program.owners
                and node.op in stage_table.SHUFFLE
                and node in self._deciding[dataflow.ORDER]
            )
        return node in self._deciding[dataflow.VALUE] or (
            node.op == "RandomShuffle" and node in self._deciding[dataflow.ORDER]
        )

    def _with_agreeing(self, deciding: list[Node], seeded: list[Node]) -> set[Node]:
        """Adds the ops that draw the same values for the same elements."""
        kept = set(deciding)
        for node in deciding:
            twins = [one for one in seeded if not one.is_stage and randomness.seeds(one) == randomness.seeds(node)]
            if not node.is_stage and len(twins) > 1:
                shifted = self._shifted_after(self._program.stage_running(node))
                kept.update(twin for twin in twins if self._program.stage_running(twin) not in shifted)
        return kept

    def _shifted_after(self, stage: Node) -> set[Node]:
        """Returns the later stages, in which an element no longer has the position that it had in `stage`."""
        after, shifted = {stage}, set()
        for node in self._program.top_level:
            for source in after.intersection(node.inputs):
                after.add(node)
                if source in shifted or source.op not in _KEEPING_POSITIONS:
                    shifted.add(node)
        return shifted

    def _random_states(self) -> dict[Node, tuple[Node, tuple[int, ...]]]:
        """Returns what the attribute `states` holds."""
        program = self._program
        users: dict[Node, list[Node]] = collections.defaultdict(list)
        unclear: set[Node] = set()
        for node in program.nodes:
            if node in program.owners and node.op not in _PASSING_HANDLES and (handle := _handle_of(node)):
                variables = program.resources_behind(handle)
                unclear |= variables if len(variables) > 1 else set()
                for variable in variables:
                    users[variable].append(node)
        shown = dataflow.Dataflow(program, through_seeds=False).reached(
            [(program.pipeline.root, None, dataflow.VALUE)]
        )[dataflow.VALUE]
        values = {
            variable: value
            for variable, nodes in users.items()
            if variable not in unclear and (value := self._first_state(variable, nodes, shown))
        }
        kept = {values[variable] for variable in values if self._deciding[dataflow.VALUE].intersection(users[variable])}
        return {
            node: (variable, value)
            for variable, value in values.items()
            if value not in kept
            for node in users[variable]
        }

    def _first_state(self, variable: Node, users: list[Node], shown: set[Node]) -> tuple[int, ...] | None:
        """Returns None unless the variable is a `tf.random.Generator`'s, or a pair that Keras draws its seeds from."""
        used = {node.op for node in users}
        if used <= GENERATOR_OPS:
            dtype = tf.int64
        elif used == {"ReadVariableOp", "AssignVariableOp"} and shown.isdisjoint(users):
            dtype = tf.as_dtype(users[0].attr("dtype").type)
        else:
            return None
        value = self._first_value(variable, dtype) if dtype.is_integer and dtype.size >= 4 else None
        if value is None or (not used <= GENERATOR_OPS and value.shape != [2]):
            return None
        return tuple(value.numpy().ravel().tolist())

    def _first_value(self, variable: Node, dtype: tf.DType) -> tf.Tensor | None:
        if variable.op == "Const" and variable.value is not None:
            return tf.raw_ops.ReadVariableOp(resource=variable.value, dtype=dtype)
        for node in self._program.top_level:
            if node.op == "AssignVariableOp" and node.inputs[0] is variable and node.inputs[1].op == "Const":
                return node.inputs[1].tensor()
        return None


def check_replayable(program: ProgramIndex) -> None:
    """Raises `SerializationError` if the pipeline has something that no seed can decide."""
    for node in program.nodes:
        if why := randomness.why_not_replayable(node):
            raise SerializationError(
                f"A seed cannot replay {program.describe(node)}, which {why}. Load it without "
                'seed, or ask the sender to pass record="all".'
            )


def is_drawing(node: Node) -> bool:
    """Whether the node is random, and is not a stage that draws once from seeds that it has."""
    if not randomness.is_random(node.op):
        return node.op.startswith("Fractional") and node.op.endswith("Pool") and not node.attr("deterministic").b
    return not node.is_stage or randomness.draws_anew(node) or randomness.is_unseeded(node)


def _handle_of(node: Node) -> Node | None:
    known = ops.signature(node.op)
    takes_handle = known and known.definition.input_arg and known.definition.input_arg[0].type == ops.RESOURCE
    return node.inputs[0] if takes_handle else None
