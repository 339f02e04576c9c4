"""Says why a position of a pipeline may not always hold the same example."""

import enum

import tensorflow as tf

from dataset_serialization._graph.analysis import dataflow, effects, randomness, shared_draws
from dataset_serialization._graph.ir import ops, stage_table
from dataset_serialization._graph.ir.pipeline import Node
from dataset_serialization._graph.ir.program_index import ProgramIndex


class Between(enum.Enum):
    """The two runs that are compared."""

    LOADS = "the same pass of two loads with no seed, as two workers make them"
    PASSES = "two passes over one load, as a split needs them to agree"


def why_order_varies(program: ProgramIndex, between: Between) -> str | None:
    """Returns the stage or op that may change the order, and why, as in "the stage shuffle has no seed"; or None.

    A random value that only changes its own element, as an augmentation does, leaves the order as it is.
    """
    by_default = randomness.races_by_default(program.top_level)
    for node in program.nodes:
        if node.is_stage and (reason := _reason_in_stage(node, program, between, by_default)):
            return f"{program.describe(node)} {reason}"
    varying = {node: reason for node in program.nodes if (reason := _why_values_vary(node, program, between))}
    if not varying:
        return None
    follow = dataflow.Dataflow(program)
    deciding = follow.reached([*follow.choices(), *follow.settings(), (program.pipeline.root, None, dataflow.ORDER)])
    shared = shared_draws.may_arrange_examples(program)
    if between is Between.PASSES:  # What the pipeline itself draws as it is built serves all of its passes.
        shared.intersection_update(program.owners)
    for node, reason in varying.items():
        is_permutation = node.op == "RandomShuffle" and node in deciding[dataflow.ORDER]
        if is_permutation or node in deciding[dataflow.VALUE] or node in shared:
            return f"{program.describe(node)} {reason}"
    return None


def _reason_in_stage(stage: Node, program: ProgramIndex, between: Between, races_by_default: bool) -> str | None:
    """Returns why the stage itself may give its elements in another order."""
    if why := randomness.why_not_replayable(stage):
        return why
    if stage.op not in stage_table.RANDOM:  # That one gives values, and orders nothing.
        is_built_anew = stage in program.owners and randomness.is_random(stage.op)
        if between is Between.PASSES and (randomness.draws_anew(stage) or is_built_anew):
            return "reshuffles"
        if between is Between.LOADS and randomness.is_unseeded(stage):
            return "has no seed"
    if randomness.races(stage, program.library, races_by_default) or stage.scalar("sloppy"):
        return "is not deterministic"
    follows_cores = between is Between.LOADS and stage.scalar("cycle_length") == tf.data.AUTOTUNE
    return "follows the number of cores" if follows_cores else None


def _why_values_vary(node: Node, program: ProgramIndex, between: Between) -> str | None:
    """Returns why the node may give other values."""
    if why := randomness.why_not_replayable(node):
        return why
    if between is Between.PASSES:
        if node.is_stage:
            is_built_anew = node in program.owners and randomness.is_random(node.op)
            return "draws anew" if randomness.draws_anew(node) or is_built_anew else None
        if randomness.is_random(node.op):
            return "is random"
    elif randomness.is_unseeded(node):
        return "has no seed"
    if node not in program.owners or not (effects.keeps_state(node) or node.op == "ReadVariableOp"):
        return None
    if node.op == "ReadVariableOp" and not any(other.op in ops.MUTATIONS for other in program.owners):
        return None
    if between is Between.PASSES:
        return "keeps state"
    is_parallel = any(
        caller.input("num_parallel_calls") or effects.shares_state_in_parallel(caller, program.library)
        for caller in program.with_callers({node})
        if caller.is_stage
    )
    return "keeps state under parallel calls" if is_parallel else None
