"""Chooses the stages whose output is recorded: the smallest parts that cover what cannot travel.

A part starts as the obstacle with all that comes before it. It grows to reach a `take` that ends it, and to take in the
stages that have to stay in step with it, such as labels that are shuffled with the same seed as the images.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import ops, stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline, topological_order
from dataset_serialization._graph.ir.program_index import Consumers
from dataset_serialization._graph.write.capture import resources
from dataset_serialization._graph.write.recording import caches, recorder
from dataset_serialization._graph.write.recording.bounds import Bounds
from dataset_serialization._tensorflow import tensors


@dataclasses.dataclass
class Place:
    """A stage to record.

    Attributes:
        obstacle: the stage that cannot travel, which is this one or comes before it.
        name: of that stage.
        why: what that stage does.
        bound: the most elements to record.
        is_widened: whether it was chosen to keep several stages in step.
    """

    stage: Node
    obstacle: Node
    name: str
    why: str
    bound: float
    is_widened: bool


def choose(pipeline: Pipeline, reasons: dict[Node, str], consumers: Consumers) -> list[Place]:
    """Returns the parts to record for the obstacles in `reasons`. None of them lies inside another."""
    demand = Bounds(pipeline).demand
    fixed_caches = {stage for stage, why in reasons.items() if why == caches.RANDOM_CACHE}
    in_step = Agreement(pipeline, consumers, fixed_caches)
    places: dict[Node, Place] = {}
    for obstacle, why in reasons.items():
        if obstacle in fixed_caches:
            stage = first = _with_a_spec(obstacle, consumers)
        else:
            stage = first = reaching_a_bound(obstacle, pipeline, consumers, demand)
        while (wider := in_step.widened(stage)) is not stage:
            stage = reaching_a_bound(wider, pipeline, consumers, demand)
        # Only a whole pass fills the sender's cache, which then holds what the receiver gets.
        fills_cache = stage in fixed_caches and not reasons.keys() & topological_order(stage.inputs)
        bound = math.inf if fills_cache else demand[stage]
        name = obstacle.label or pipeline.stage_name(obstacle)
        places.setdefault(stage, Place(stage, obstacle, name, why, bound, stage is not first))
    return [places[node] for node in topological_order([pipeline.root], places.__contains__) if node in places]


def reaching_a_bound(stage: Node, pipeline: Pipeline, consumers: Consumers, demand: dict[Node, float]) -> Node:
    """Returns `stage`, or a later stage that has to be recorded along with it.

    A later one is needed to reach a bound behind a filter or the like, to let `ignore_errors` drop the stage's
    errors, or because the stage's own elements are not described. Only the last reason can freeze a shuffle.
    """
    place = current = stage
    covered = set(topological_order([stage]))
    while len(set(consumers.of(current))) == 1:
        current = consumers.of(current)[0]
        added = [node for node in topological_order([current], covered.__contains__) if node not in covered]
        if current.op in stage_table.REPEAT or any(randomness.varies(node, pipeline.library) for node in added):
            break
        covered.update(added)
        ends = current.op in stage_table.TAKE_WHILE or demand[current] < math.inf
        is_open = demand[place] == math.inf and place.op not in stage_table.TAKE_WHILE
        if current.is_stage and (current.op in stage_table.IGNORE_ERRORS or (is_open and ends)):
            place = current
    return _with_a_spec(place, consumers)


def _with_a_spec(stage: Node, consumers: Consumers) -> Node:
    """Returns `stage`, or a later one that covers all its readers if its own elements are not described.

    TensorFlow's graph says only "variant" for a ragged or sparse element, which is too little to record it.
    """
    while recorder.spec_of(stage) is None and (readers := consumers.of(stage)):
        stage = readers[0] if len(set(readers)) == 1 else consumers.where_branches_join(stage)
    return stage


_STATE_BYTES = 64  # A random generator's variable is smaller.
# These hand on their nth element as the nth, so random ops before and after them still draw for the same one.
_KEEPING_POSITIONS = (
    stage_table.TRANSPARENT
    | stage_table.MAPS
    | stage_table.REPEAT
    | stage_table.SCAN
    | stage_table.TAKE
    | stage_table.ZIP
)


class _Stream(NamedTuple):
    """A series of random values that goes on from pass to pass. Stages with equal seeds draw the same.

    Attributes:
        drawn_by: the op, `_EPOCHS` or `_VARIABLE`.
    """

    drawn_by: str
    seeds: object


_EPOCHS, _VARIABLE = "a stage's epochs", "a variable"


class Agreement:
    """Finds the stages that have to be recorded together, since they would fall out of step otherwise.

    `fixed_caches` are the caches over random values, which the writer fills and records.
    """

    def __init__(self, pipeline: Pipeline, consumers: Consumers, fixed_caches: Collection[Node]) -> None:
        self._pipeline, self._library = pipeline, pipeline.library
        self._consumers, self._fixed_caches = consumers, fixed_caches
        self._resources = resources.find(pipeline)
        stages = [node for node in consumers.order if node.op != "Const"]
        self._mutating = {stage for stage in stages if ops.MUTATIONS & self._library.op_names([stage])}
        self._streams = {stage: streams for stage in stages if (streams := self._streams_of(stage))}

    def widened(self, place: Node) -> Node:
        """Returns a later stage that has to be recorded with `place`, or `place` itself."""
        inside = set(topological_order([place]))
        # Once filled, two such caches stay as they are, whatever they have in common.
        settled = {place, *self._fixed_caches} if place in self._fixed_caches else {place}
        for stage in topological_order([self._pipeline.root], settled.__contains__):
            if stage in inside or stage in settled or stage.op == "Const":
                continue
            shared = topological_order(source for source in stage.inputs if source in inside and source is not place)
            if self._shares_state(inside, [stage, *shared]) or self._agrees(place, inside, stage, shared):
                return self._consumers.meeting_point(place, stage)
        return self._joined(place)

    def _shares_state(self, inside: set[Node], outside: list[Node]) -> bool:
        """Whether both groups of stages use a table or a variable that one of them changes."""

        def used_by(stages: Iterable[Node]) -> set[Node]:
            return {source for stage in stages for source in stage.inputs if source in self._resources}

        changed = used_by(self._mutating & inside) | used_by(self._mutating.intersection(outside))
        return bool(changed) and bool(changed & used_by(inside) & used_by(outside))

    def _agrees(self, place: Node, inside: set[Node], stage: Node, shared: list[Node]) -> bool:
        """Whether `stage`, or the part of `inside` that it also reads, draws what a recorded stage does."""
        if any(map(randomness.has_epochs, shared)):
            return True
        streams = {stream for node in (stage, *shared) for stream in self._streams.get(node, ())}
        seeds = {stream.seeds for stream in streams}
        for recorded in inside.intersection(self._streams) if streams else ():
            if stage in self._consumers.after([recorded]) and recorded not in shared:
                # In one chain, equal seeds mean nothing unless the same op draws for the same element.
                aligned = self._consumers.after([recorded], lambda node: node.op in _KEEPING_POSITIONS)
                if stage in aligned and any(same.drawn_by != _EPOCHS for same in streams & self._streams[recorded]):
                    return True
            elif any(stream.seeds in seeds for stream in self._streams[recorded]):
                return not self._is_mixture(self._consumers.meeting_point(place, stage))
        return False

    def _joined(self, place: Node) -> Node:
        """Returns the stage where the branches over a random `place` meet, or `place` if it is not random.

        Each branch over a random stage gets values of its own, and one recording would give them all the same.
        """
        uncached = [
            node for node in topological_order([place], lambda node: node.op in stage_table.STORING) if node.is_stage
        ]
        if not any(node.op not in stage_table.STORING and randomness.varies(node, self._library) for node in uncached):
            return place
        join = self._consumers.where_branches_join(place)
        takes_turns = any(randomness.has_epochs(node) or node in self._mutating for node in uncached)
        return place if self._is_mixture(join) and not takes_turns else join

    def _is_mixture(self, stage: Node) -> bool:
        """Whether the stage picks among its inputs at random, so that it pairs none of their elements."""
        selector = topological_order(stage.inputs[:1]) if stage.op in stage_table.CHOOSE else []
        return any(node.op in stage_table.RANDOM for node in selector)

    def _streams_of(self, stage: Node) -> set[_Stream]:
        """Returns the series of random values that a stage draws from."""
        streams = {_Stream(_EPOCHS, randomness.seeds(stage))} if randomness.has_epochs(stage) else set()
        for definition in self._library.inside([stage]):
            if randomness.is_random(definition.op) and definition.op not in randomness.SEEDED_STAGES:
                seeds = randomness.seeds(Node(definition.op, definition=definition))
                streams.update([_Stream(definition.op, seeds)] if any(seeds) else [])
        for source in stage.inputs if stage in self._mutating else ():
            variable = self._resources.get(source)
            if isinstance(variable, resources.Variable) and tensors.byte_size(value := variable.read()) <= _STATE_BYTES:
                streams.add(_Stream(_VARIABLE, tensors.to_proto(value).SerializeToString()))
        return streams
