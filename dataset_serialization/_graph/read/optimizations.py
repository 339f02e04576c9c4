"""Does two of tf.data's own optimizations, which it does not apply to stages that a `flat_map` builds or captures.

before:  rows.map(f)                      rows.shuffle(n, seed=1).repeat(3)
after:   rows.map(f, AUTOTUNE)            rows.shuffle_and_repeat(n, 3, seed=1)
"""

from dataset_serialization._graph.analysis import effects, randomness
from dataset_serialization._graph.ir import build, integers, pseudo_stages, stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline, topological_order
from dataset_serialization._graph.ir.program_index import Consumers, ProgramIndex


def parallelize_maps(program: ProgramIndex) -> None:
    """Gives parallel calls to each pure `map` that tf.data would give them, if it could see it. Works in place."""
    settings = build.options_of(program.pipeline.root).autotune_options
    if not _is_on(program.pipeline, "map_parallelization") or (settings.HasField("enabled") and not settings.enabled):
        return
    acting = {
        node for node in program.owners if effects.keeps_state(node) or effects.leaves_traces(node, program.library)
    }
    hidden = topological_order(
        node.inputs[0] for node in program.top_level if node.op in (pseudo_stages.PASS, pseudo_stages.EPOCHS)
    )
    for node in set(hidden) - program.after(program.with_callers(acting)):
        if node.op in stage_table.MAP and _may_run_in_parallel(node) and program.computes(node):
            node.become(build.in_parallel(node))


def fuse_inner_repeats(pipeline: Pipeline) -> None:
    """Fuses seeded reshuffles with their `repeat`, in place. Fused, they use up fewer of their orders."""
    consumers = Consumers(pipeline)
    repeats = [node for node in consumers.order if node.op in stage_table.REPEAT]
    for repeat in repeats if len(repeats) > 1 and _is_on(pipeline, "shuffle_and_repeat_fusion") else ():
        shuffle, count = repeat.inputs
        is_alone = shuffle.op == stage_table.SHUFFLE.op and len(consumers.of(shuffle)) == 1
        if is_alone and randomness.has_epochs(shuffle) and (integers.known(count) or 0) > 1:
            inputs = [*shuffle.inputs[:4], count, shuffle.inputs[4]]
            repeat.become(build.changed(shuffle, inputs, stage_table.SHUFFLE_AND_REPEAT.op))


def _is_on(pipeline: Pipeline, optimization: str) -> bool:
    settings = build.options_of(pipeline.root).optimization_options
    chosen = next((name for name in (optimization, "apply_default_optimizations") if settings.HasField(name)), None)
    return chosen is None or getattr(settings, chosen)


def _may_run_in_parallel(stage: Node) -> bool:
    is_plain = stage.attr("use_inter_op_parallelism").b and stage.attr("preserve_cardinality").b
    return is_plain and not stage.attr("force_synchronous").b
