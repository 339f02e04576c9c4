"""Finds the caches that hold, or will hold, other values than a copy's empty cache would be filled with."""

import tensorflow as tf

from dataset_serialization._graph.analysis import effects, file_names, randomness
from dataset_serialization._graph.ir import ops, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, Origin, Pipeline, topological_order
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.capture.resources import Resources
from dataset_serialization._graph.write.recording import cache_contents
from dataset_serialization._options import READ_FILES
from dataset_serialization._tensorflow import variants

RANDOM_CACHE = "keeps random values"


def to_record(
    stages: list[Node], pipeline: Pipeline, resources: Resources, reasons: dict[Node, str]
) -> dict[Node, str]:
    """Returns why, for each such cache or snapshot. `reasons` has the stages that are recorded anyway."""
    library, racing = pipeline.library, randomness.races_by_default(stages)
    random: set[Node] = set()
    changeable = {node for node, resource in resources.items() if resource and resource.is_mutable}
    if changeable and not pipeline.op_names() & ops.MUTATIONS:
        changeable = {node for node in changeable if node.origin is not Origin.RESTORED}
    caches = {}
    for stage in stages:
        is_random = randomness.varies(stage, library) or randomness.is_unseeded_source(stage)
        if is_random or randomness.races(stage, library, racing) or random & {*stage.inputs}:
            random.add(stage)
        if stage in reasons or changeable & {*stage.inputs}:
            changeable.add(stage)
        if stage.op not in stage_table.STORING:
            continue
        if not (stage in random or stage in changeable or _may_be_stale(stage, library)):
            continue
        if variants.cardinality(evaluation.variant_of(stage, library)) == tf.data.INFINITE_CARDINALITY:
            continue  # It never fills.
        why = RANDOM_CACHE if stage in random else _why_stale(stage, stage in changeable, library)
        if why:
            caches[stage] = why
            random.discard(stage)
            changeable.discard(stage)
    return caches


def _may_be_stale(cache: Node, library: Library) -> bool:
    """A snapshot can also give its elements in another order than its input did. A cache's file travels by name."""
    if not file_names.is_memory_cache(cache):
        return cache.op in stage_table.SNAPSHOT
    nodes = topological_order([cache])
    # The options of another dataset that read this cache may have let its parallel stages race as they filled it.
    if any(randomness.races(node, library, by_default=True) for node in nodes):
        return True
    in_attributes = map(effects.file_in_attribute, library.inside(nodes))
    return bool(library.op_names(nodes) & ops.BY_EFFECT[READ_FILES]) or any(in_attributes)


def _why_stale(cache: Node, is_changeable: bool, library: Library) -> str | None:
    filled = cache_contents.is_filled(cache, library)
    if filled is False:
        return None
    # Where the state is unknown, recording is exact in either case.
    if is_changeable or filled is None:
        return "holds values that its input may not give again"
    return (
        None
        if cache_contents.is_current(cache, library)
        else "holds values that its input or its files may no longer give"
    )
