"""Applies the reader's `seed`, `shard` and `skip` to a pipeline."""

import dataclasses

from dataset_serialization._graph.loading.replay import (
    agreement,
    batch_size,
    integers,
    keys,
    lowering,
    optimizations,
    options,
    seeding,
    selection,
    sequencing,
    stand_ins,
)
from dataset_serialization._graph.loading.replay.arguments import Replay
from dataset_serialization._graph.loading.replay.integers import Int
from dataset_serialization._graph.loading.replay.keys import key_of
from dataset_serialization._graph.loading.replay.stand_ins import Positions
from dataset_serialization._graph.loading.replay.view import View
from dataset_serialization._graph.model import ops
from dataset_serialization._graph.model.pipeline import Library, Node, Pipeline, copy_nodes


def with_seed(pipeline: Pipeline, seed: int | Node, rules: keys.Rules) -> Pipeline:
    """Returns a new pipeline, and leaves `pipeline` as it was. A node has to give what `key_of` returns."""
    if rules.for_client:
        pipeline = _with_root(pipeline, keys.without_sizes_of_sources(pipeline.root))
    seeded = _seeded(_own_copy(pipeline), key_of(seed) if isinstance(seed, int) else seed, rules)
    return lowering.lowered_pipeline(_looking_like(pipeline, seeded))


def apply(pipeline: Pipeline, replay: Replay) -> Pipeline:
    """Returns a new pipeline. It may have stand-in stages, which stay until mapped rows have become row numbers."""
    rewritten = _own_copy(pipeline)
    if replay.seed is not None:
        rewritten = _seeded(rewritten, key_of(replay.seed), keys.Rules())
    if replay.shard is not None or replay.skip:
        rewritten = _selected(rewritten, replay)
    return dataclasses.replace(_looking_like(pipeline, rewritten), loaded_with=str(replay))


def _selected(pipeline: Pipeline, replay: Replay) -> Pipeline:
    if replay.seed is None:
        optimizations.fuse_inner_repeats(pipeline)
    view = View(pipeline)
    if replay.seed is None and (reason := agreement.why_orders_differ(view)):
        option, loads = ("skip", "each load") if replay.shard is None else ("shard", "each worker")
        raise ValueError(
            f"{option} needs the same order in {loads}, but {reason}. Pass seed=, with the same value for {loads}."
        )
    index, count = replay.shard or (0, 1)
    start = min(replay.skip * count, integers.MAX // 2)  # No pass gets that far.
    return _with_root(pipeline, selection.select(view, Positions(start, index, 1, count)))


def _looking_like(original: Pipeline, pipeline: Pipeline) -> Pipeline:
    """Gives back what tf.data cannot see or do inside the functions that the stand-ins become."""
    op_names = pipeline.op_names()
    root = pipeline.root
    if stand_ins.VARIABLE in op_names:
        optimizations.parallelize_maps(View(pipeline))
    settings = options.of(root)
    root = batch_size.kept(original.root, root, pipeline.library, may_run_ahead=op_names.isdisjoint(ops.MUTATIONS))
    if stand_ins.VARIABLE in op_names and settings.ByteSize():
        root = options.added(root, settings)
    return _with_root(pipeline, root)


def _own_copy(pipeline: Pipeline) -> Pipeline:
    return dataclasses.replace(pipeline, root=copy_nodes(pipeline.root), library=Library(pipeline.library))


def _with_root(pipeline: Pipeline, root: Node) -> Pipeline:
    return dataclasses.replace(pipeline, root=root)


def _seeded(pipeline: Pipeline, key: Int, rules: keys.Rules) -> Pipeline:
    pipeline = _with_root(pipeline, seeding.seeded(View(pipeline), key, rules))
    return sequencing.in_fixed_order(View(pipeline))
