"""Applies the reader's `seed`, `epochs`, `shard` and related options. `PASSES` lists the steps in their order."""

import dataclasses

from dataset_serialization._graph.analysis import order
from dataset_serialization._graph.ir import build, integers, ops, passes, pseudo_stages, stage_table
from dataset_serialization._graph.ir.integers import Int
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, copy_nodes
from dataset_serialization._graph.ir.program_index import ProgramIndex
from dataset_serialization._graph.ir.pseudo_stages import Positions
from dataset_serialization._graph.read import batch_size, epochs, lowering, optimizations, selection, source_shards
from dataset_serialization._graph.read.load_options import AS_SENT, BY_SOURCE, LoadOptions
from dataset_serialization._graph.read.seeding import keys, rewrite, sequencing
from dataset_serialization._graph.read.seeding.keys import key_of
from dataset_serialization._graph.runtime import defer
from dataset_serialization._tensorflow import protos

_FURTHEST = integers.MAX // 4  # No pass gets that far.
_index = ProgramIndex.for_rewriting


@dataclasses.dataclass
class _Request:
    """What the passes share.

    Attributes:
        original: the last stage, before any pass.
        key: the number that stands for the seed, if there is one.
        settings: the pipeline's `tf.data.Options`, once the passes have hidden the stages that set them.
    """

    original: Node
    key: Int | None
    rules: keys.Rules
    options: LoadOptions = AS_SENT
    settings: protos.DatasetOptions | None = None

    @property
    def source_shard(self) -> tuple[int, int] | None:
        """The shard, if it is cut at the source and is not the whole."""
        shard = self.options.shard
        return shard if shard and shard[1] > 1 and self.options.shard_by == BY_SOURCE else None

    @property
    def position_shard(self) -> tuple[int, int] | None:
        """The shard, if the last elements are dealt out."""
        return None if self.options.shard_by == BY_SOURCE else self.options.shard

    @property
    def selects(self) -> bool:
        """Whether only some positions of the last stage are wanted."""
        return bool(self.position_shard or self.options.start or self.options.skip)


def apply(pipeline: Pipeline, options: LoadOptions) -> Pipeline:
    """Returns a new pipeline with the reader's options. Its pseudo-stages stay until `binding` lowers them."""
    key = None if options.seed is None else key_of(options.seed)
    request = _Request(pipeline.root, key, keys.Rules(), options)
    return dataclasses.replace(passes.run(PASSES, _own_copy(pipeline), request), loaded_with=str(options))


def with_seed(pipeline: Pipeline, seed: int | Node, rules: keys.Rules) -> Pipeline:
    """Returns a new pipeline under a seed, with no pseudo-stages. A node has to give what `key_of` returns."""
    if rules.for_client:
        pipeline = _with_root(pipeline, keys.without_sizes_of_sources(pipeline.root))
    request = _Request(pipeline.root, key_of(seed) if isinstance(seed, int) else seed, rules)
    return lowering.lowered_pipeline(passes.run(PASSES, _own_copy(pipeline), request))


def _check_order(pipeline: Pipeline, request: _Request) -> None:
    """Refuses to count positions or epochs without a seed, if another load would have others."""
    options = request.options
    given = {"shard": request.position_shard, "start": options.start, "skip": options.skip, "epochs": options.epochs}
    name = next((name for name, value in given.items() if value), None)
    if request.key is None and name:
        _require_same_order(pipeline, name, "each worker" if name == "shard" else "each load")


def _cut_at_source(pipeline: Pipeline, request: _Request) -> Pipeline | None:
    """Gives the worker its own files or rows."""
    if not request.source_shard:
        return None
    for node in filter(pseudo_stages.is_cut, pipeline.nodes()):  # The pipeline is a worker's share, written again.
        node.become(build.changed(node, node.inputs, _is_cut=False))
    pipeline = _with_root(pipeline, source_shards.cut(_index(pipeline), *request.source_shard))
    for cut in _cuts(pipeline, request) if request.key is None else ():
        _require_same_order(_with_root(pipeline, cut.inputs[0]), "shard", "each worker")
    return pipeline


def _seed(pipeline: Pipeline, request: _Request) -> Pipeline | None:
    """Makes each random value follow from the seed, the pass and the element's position."""
    if request.key is None and not request.source_shard:
        return None
    program = _index(pipeline)
    worker = keys.salt_of_worker(request.source_shard[0]) if request.source_shard else 0
    if request.key is not None:
        return _with_root(pipeline, rewrite.seeded(program, request.key, request.rules, worker))
    # What the sender seeded would otherwise draw the same numbers on every worker.
    own = source_shards.after_cuts(program)
    return _with_root(pipeline, rewrite.seeded(program, key_of(0), request.rules, worker, only=own))


def _fix_order(pipeline: Pipeline, request: _Request) -> Pipeline | None:
    """Takes timing and the number of cores out of a seeded pipeline."""
    return None if request.key is None else sequencing.in_fixed_order(_index(pipeline))


def _join_epochs(pipeline: Pipeline, request: _Request) -> Pipeline | None:
    """Puts the passes that `epochs` names one after another."""
    if request.options.epochs is None:
        return None
    request.settings = build.options_of(pipeline.root)
    return _with_root(pipeline, epochs.one_after_another(_index(pipeline), request.options.epochs))


def _fuse_repeats(pipeline: Pipeline, request: _Request) -> None:
    """Fuses the sender's seeded shuffles with their repeats, before `_select` hides them from tf.data's optimizer."""
    if request.key is None and request.selects:
        optimizations.fuse_inner_repeats(pipeline)


def _defer_maps(pipeline: Pipeline, request: _Request) -> Pipeline | None:
    """Moves costly maps after the shuffles and interleaves at which a selection would stop."""
    for cut in _cuts(pipeline, request):
        cut.inputs[0] = defer.maps_last(_index(pipeline), cut.inputs[0])
    return _with_root(pipeline, defer.maps_last(_index(pipeline), pipeline.root)) if request.selects else None


def _move_cuts(pipeline: Pipeline, request: _Request) -> None:
    """Moves each cut further up by position, where that gives the same elements, as through a `take` or a `zip`."""
    if not request.source_shard or not pipeline.op_names().isdisjoint(stage_table.GLOBAL_SHUFFLE):
        return  # That stage reads its input by index, which a moved selection does not allow.
    index, count = request.source_shard
    for cut in _cuts(pipeline, request):
        cut.become(selection.select(_index(pipeline), cut.inputs[0], Positions(0, index, 1, count)))


def _even_out(pipeline: Pipeline, request: _Request) -> Pipeline | None:
    """Applies `start`, and leaves out the last elements that would not give one to each worker."""
    if not (request.options.even_shards and request.position_shard):
        return None
    start, workers = min(request.options.start, _FURTHEST), request.position_shard[1]
    return _with_root(pipeline, selection.in_whole_groups(_index(pipeline), start, workers))


def _select(pipeline: Pipeline, request: _Request) -> Pipeline | None:
    """Leaves out the elements that `start`, `shard` and `skip` do not want, as near the source as it can."""
    if not request.selects:
        return None
    index, count = request.position_shard or (0, 1)
    start = 0 if request.options.even_shards else request.options.start
    positions = Positions(min(start + request.options.skip * count, _FURTHEST), (start + index) % count, 1, count)
    return _with_root(pipeline, selection.select(_index(pipeline), pipeline.root, positions))


def _declare_mixtures(pipeline: Pipeline, request: _Request) -> None:
    """Gives each mixture its shapes back. TensorFlow loses them, and an added `concatenate` would see scalars."""
    for node in pipeline.nodes():
        if node.op in stage_table.CHOOSE:
            node.become(build.with_declared_shapes(node.copy(), pipeline.library))


def _parallelize_maps(pipeline: Pipeline, request: _Request) -> None:
    """Runs plain maps in parallel, as tf.data would if they were not built inside a `flat_map` now."""
    if _builds_stages_anew(pipeline):
        optimizations.parallelize_maps(_index(pipeline))


def _restore_batch_size(pipeline: Pipeline, request: _Request) -> Pipeline:
    """Shows Keras and `tf.distribute` the batch size again, where a new stage has hidden it."""
    # Running ahead would change a variable for the next pass. Epochs have variables of their own, and even shards read
    # ahead as it is.
    changes_state = any(inner.op in ops.MUTATIONS for inner in pipeline.library.inside(pipeline.nodes()))
    may_run_ahead = not changes_state or request.options.epochs is not None or request.options.even_shards
    return _with_root(pipeline, batch_size.kept(request.original, pipeline.root, pipeline.library, may_run_ahead))


def _restore_options(pipeline: Pipeline, request: _Request) -> Pipeline | None:
    """Repeats the pipeline's options at its end, which they do not reach from inside a `flat_map`."""
    if not _builds_stages_anew(pipeline):
        return None
    settings = build.options_of(pipeline.root) if request.settings is None else request.settings
    return _with_root(pipeline, build.with_options(pipeline.root, settings)) if settings.ByteSize() else None


PASSES = (
    _check_order,
    _cut_at_source,
    _seed,
    _fix_order,
    _join_epochs,
    _fuse_repeats,
    _defer_maps,
    _move_cuts,
    _even_out,
    _select,
    _declare_mixtures,
    _parallelize_maps,
    _restore_batch_size,
    _restore_options,
)


def _require_same_order(pipeline: Pipeline, option: str, loads: str) -> None:
    if reason := order.why_order_varies(_index(pipeline), order.Between.LOADS):
        raise ValueError(
            f"{option} needs the same order in {loads}, but {reason}. Pass seed=, with the same value for {loads}."
        )


def _cuts(pipeline: Pipeline, request: _Request) -> list[Node]:
    return list(filter(pseudo_stages.is_cut, pipeline.nodes())) if request.source_shard else []


def _builds_stages_anew(pipeline: Pipeline) -> bool:
    """Whether some stages are built for each pass or epoch, by the function of a `flat_map`."""
    return any(node.op == pseudo_stages.VARIABLE for node in pipeline.nodes())


def _own_copy(pipeline: Pipeline) -> Pipeline:
    return dataclasses.replace(pipeline, root=copy_nodes(pipeline.root), library=Library(pipeline.library))


def _with_root(pipeline: Pipeline, root: Node) -> Pipeline:
    return dataclasses.replace(pipeline, root=root)
