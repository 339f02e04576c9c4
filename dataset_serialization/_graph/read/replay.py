"""Applies the reader's `seed`, `shard` and `skip` to a pipeline. `PASSES` lists the steps in their order."""

import dataclasses

from dataset_serialization._graph.analysis import order
from dataset_serialization._graph.ir import build, integers, ops, passes, pseudo_stages
from dataset_serialization._graph.ir.integers import Int
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, copy_nodes
from dataset_serialization._graph.ir.program_index import ProgramIndex
from dataset_serialization._graph.ir.pseudo_stages import Positions
from dataset_serialization._graph.read import batch_size, lowering, optimizations, selection
from dataset_serialization._graph.read.load_options import LoadOptions
from dataset_serialization._graph.read.seeding import keys, rewrite, sequencing
from dataset_serialization._graph.read.seeding.keys import key_of


@dataclasses.dataclass(frozen=True)
class _Request:
    """What the passes share.

    Attributes:
        original: the last stage, before any pass.
        key: the number that stands for the seed, if there is one.
    """

    original: Node
    key: Int | None
    rules: keys.Rules
    shard: tuple[int, int] | None = None
    skip: int = 0

    @property
    def selects(self) -> bool:
        return self.shard is not None or self.skip > 0


def apply(pipeline: Pipeline, replay: LoadOptions) -> Pipeline:
    """Returns a new pipeline with the reader's options. Its stand-in stages stay until `binding` lowers them."""
    key = None if replay.seed is None else key_of(replay.seed)
    request = _Request(pipeline.root, key, keys.Rules(), replay.shard, replay.skip)
    return dataclasses.replace(passes.run(PASSES, _own_copy(pipeline), request), loaded_with=str(replay))


def with_seed(pipeline: Pipeline, seed: int | Node, rules: keys.Rules) -> Pipeline:
    """Returns a new pipeline under a seed, with no stand-ins. A node has to give what `key_of` returns."""
    if rules.for_client:
        pipeline = _with_root(pipeline, keys.without_sizes_of_sources(pipeline.root))
    request = _Request(pipeline.root, key_of(seed) if isinstance(seed, int) else seed, rules)
    return lowering.lowered_pipeline(passes.run(PASSES, _own_copy(pipeline), request))


def _seed(pipeline: Pipeline, request: _Request) -> Pipeline | None:
    """Makes each random value follow from the seed, the pass and the element's position."""
    if request.key is None:
        return None
    return _with_root(pipeline, rewrite.seeded(ProgramIndex.for_rewriting(pipeline), request.key, request.rules))


def _fix_order(pipeline: Pipeline, request: _Request) -> Pipeline | None:
    """Takes timing and the number of cores out of a seeded pipeline."""
    return None if request.key is None else sequencing.in_fixed_order(ProgramIndex.for_rewriting(pipeline))


def _fuse_repeats(pipeline: Pipeline, request: _Request) -> None:
    """Fuses the sender's seeded shuffles with their repeats, before `_select` hides them from tf.data's optimizer."""
    if request.key is None and request.selects:
        optimizations.fuse_inner_repeats(pipeline)


def _select(pipeline: Pipeline, request: _Request) -> Pipeline | None:
    """Leaves out the elements that `shard` and `skip` do not want, as near the source as it can."""
    if not request.selects:
        return None
    program = ProgramIndex.for_rewriting(pipeline)
    if request.key is None and (reason := order.why_order_varies(program, order.Between.LOADS)):
        option, loads = ("skip", "each load") if request.shard is None else ("shard", "each worker")
        raise ValueError(
            f"{option} needs the same order in {loads}, but {reason}. Pass seed=, with the same value for {loads}."
        )
    index, count = request.shard or (0, 1)
    start = min(request.skip * count, integers.MAX // 2)  # No pass gets that far.
    return _with_root(pipeline, selection.select(program, Positions(start, index, 1, count)))


def _parallelize_maps(pipeline: Pipeline, request: _Request) -> None:
    """Runs plain maps in parallel, as tf.data would if they were not built inside a `flat_map` now."""
    if _builds_stages_anew(pipeline):
        optimizations.parallelize_maps(ProgramIndex.for_rewriting(pipeline))


def _restore_batch_size(pipeline: Pipeline, request: _Request) -> Pipeline:
    """Shows Keras and `tf.distribute` the batch size again, where a new stage has hidden it."""
    may_run_ahead = pipeline.op_names().isdisjoint(ops.MUTATIONS)
    return _with_root(pipeline, batch_size.kept(request.original, pipeline.root, pipeline.library, may_run_ahead))


def _restore_options(pipeline: Pipeline, request: _Request) -> Pipeline | None:
    """Repeats the pipeline's options at its end, which they do not reach from inside a `flat_map`."""
    if _builds_stages_anew(pipeline) and (settings := build.options_of(pipeline.root)).ByteSize():
        return _with_root(pipeline, build.with_options(pipeline.root, settings))
    return None


PASSES = (_seed, _fix_order, _fuse_repeats, _select, _parallelize_maps, _restore_batch_size, _restore_options)


def _builds_stages_anew(pipeline: Pipeline) -> bool:
    """Whether some stages are built for each pass or epoch, by the function of a `flat_map`."""
    return any(node.op == pseudo_stages.VARIABLE for node in pipeline.nodes())


def _own_copy(pipeline: Pipeline) -> Pipeline:
    return dataclasses.replace(pipeline, root=copy_nodes(pipeline.root), library=Library(pipeline.library))


def _with_root(pipeline: Pipeline, root: Node) -> Pipeline:
    return dataclasses.replace(pipeline, root=root)
