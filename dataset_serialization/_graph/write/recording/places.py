"""Chooses the stages whose output is recorded: the smallest parts that cover what cannot travel."""

import dataclasses
import math

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline, topological_order
from dataset_serialization._graph.ir.program_index import Consumers
from dataset_serialization._graph.write.recording import agreement, caches, recorder
from dataset_serialization._graph.write.recording.bounds import Bounds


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
    demand = Bounds(pipeline).demand
    fixed_caches = {stage for stage, why in reasons.items() if why == caches.RANDOM_CACHE}
    in_step = agreement.Agreement(pipeline, consumers, fixed_caches)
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
        if current.op == "RepeatDataset" or any(randomness.varies(node, pipeline.library) for node in added):
            break
        covered.update(added)
        ends = current.op == "TakeWhileDataset" or demand[current] < math.inf
        is_open = demand[place] == math.inf and place.op != "TakeWhileDataset"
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
