"""Whether every worker that loads a pipeline without a seed gets the same elements in the same order."""

import tensorflow as tf

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.loading.replay import flow, plan, purity, shared_draws
from dataset_serialization._graph.loading.replay.view import View
from dataset_serialization._graph.model import ops
from dataset_serialization._graph.model.pipeline import Node


def why_orders_differ(view: View) -> str | None:
    """Returns the stage or op that may give two loads another order, and why. Returns None if they have the same."""
    by_default = randomness.races_by_default(view.top_level)
    for node in view.nodes:
        if node.is_stage and (reason := _reason_in_stage(node, view, by_default)):
            return f"{view.describe(node)} {reason}"
    varying = {node: reason for node in view.nodes if (reason := _why_values_differ(node, view))}
    if not varying:
        return None
    follow = flow.Flow(view)
    deciding = follow.reached([*follow.choices(), *follow.settings(), (view.pipeline.root, None, flow.ORDER)])
    arranging = deciding[flow.VALUE] | shared_draws.may_arrange_examples(view)
    for node, reason in varying.items():
        if node in arranging or (node.op == "RandomShuffle" and node in deciding[flow.ORDER]):
            return f"{view.describe(node)} {reason}"
    return None


def _reason_in_stage(stage: Node, view: View, by_default: bool) -> str | None:
    if why := plan.why_not_replayable(stage):
        return why
    if stage.op == "ShuffleDatasetV2" or (randomness.is_unseeded(stage) and "RandomDataset" not in stage.op):
        return "has no seed"
    if randomness.races(stage, view.library, by_default) or stage.scalar("sloppy"):
        return "is not deterministic"
    return "follows the number of cores" if stage.scalar("cycle_length") == tf.data.AUTOTUNE else None


def _why_values_differ(node: Node, view: View) -> str | None:
    if why := plan.why_not_replayable(node):
        return why
    if randomness.is_unseeded(node):
        return "has no seed"
    has_state = purity.keeps_state(node) or node.op == "ReadVariableOp"
    if has_state and node in view.owners:
        callers = view.with_callers({node})
        is_parallel = any(caller.input("num_parallel_calls") for caller in callers if caller.is_stage)
        changes = node.op != "ReadVariableOp" or any(other.op in ops.MUTATIONS for other in view.owners)
        if is_parallel and changes:
            return "keeps state under parallel calls"
    return None
