"""Whether every worker that loads a pipeline without a seed gets the same elements in the same order."""

import tensorflow as tf

from dataset_serialization._graph.analysis import dataflow, effects, randomness
from dataset_serialization._graph.ir import ops, stage_table
from dataset_serialization._graph.ir.pipeline import Node
from dataset_serialization._graph.ir.program_index import ProgramIndex
from dataset_serialization._graph.read.seeding import plan, shared_draws


def why_orders_differ(program: ProgramIndex) -> str | None:
    """Returns the stage or op that may give two loads another order, and why. Returns None if they have the same."""
    by_default = randomness.races_by_default(program.top_level)
    for node in program.nodes:
        if node.is_stage and (reason := _reason_in_stage(node, program, by_default)):
            return f"{program.describe(node)} {reason}"
    varying = {node: reason for node in program.nodes if (reason := _why_values_differ(node, program))}
    if not varying:
        return None
    follow = dataflow.Dataflow(program)
    deciding = follow.reached([*follow.choices(), *follow.settings(), (program.pipeline.root, None, dataflow.ORDER)])
    arranging = deciding[dataflow.VALUE] | shared_draws.may_arrange_examples(program)
    for node, reason in varying.items():
        if node in arranging or (node.op == "RandomShuffle" and node in deciding[dataflow.ORDER]):
            return f"{program.describe(node)} {reason}"
    return None


def _reason_in_stage(stage: Node, program: ProgramIndex, by_default: bool) -> str | None:
    if why := plan.why_not_replayable(stage):
        return why
    if stage.op == "ShuffleDatasetV2" or (randomness.is_unseeded(stage) and stage.op not in stage_table.RANDOM):
        return "has no seed"
    if randomness.races(stage, program.library, by_default) or stage.scalar("sloppy"):
        return "is not deterministic"
    return "follows the number of cores" if stage.scalar("cycle_length") == tf.data.AUTOTUNE else None


def _why_values_differ(node: Node, program: ProgramIndex) -> str | None:
    if why := plan.why_not_replayable(node):
        return why
    if randomness.is_unseeded(node):
        return "has no seed"
    has_state = effects.keeps_state(node) or node.op == "ReadVariableOp"
    if has_state and node in program.owners:
        callers = program.with_callers({node})
        is_parallel = any(caller.input("num_parallel_calls") for caller in callers if caller.is_stage)
        changes = node.op != "ReadVariableOp" or any(other.op in ops.MUTATIONS for other in program.owners)
        if is_parallel and changes:
            return "keeps state under parallel calls"
    return None
