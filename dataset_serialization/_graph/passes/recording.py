"""Runs the stages that cannot travel, and puts their output in their place."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from dataset_serialization._errors import RecordedStageWarning, SerializationError, SizeLimitError, warn
from dataset_serialization._graph import ops, randomness, running, tensors
from dataset_serialization._graph.passes import caches
from dataset_serialization._graph.passes.bounds import Bounds
from dataset_serialization._graph.passes.columns import Columns
from dataset_serialization._graph.pipeline import Library, Node, Pipeline, in_order, make
from dataset_serialization._options import WriterOptions
from dataset_serialization._progress import progress
from dataset_serialization._tensorflow import datasets, runtime, specs

_BATCH_BYTES = 2**22
_BOUND_IT = "Bound it with take(), or put repeat() after it."


def record(pipeline: Pipeline, reasons: dict[Node, str], options: WriterOptions) -> None:
    """Records the smallest parts of the pipeline that cover the stages in `reasons`."""
    bounds = Bounds(pipeline)
    places: dict[Node, tuple[str, str]] = {}
    for stage, why in reasons.items():
        place = stage if why == caches.RANDOM_CACHE else bounds.place_for(stage, _spec_of(stage) is not None)
        while entangled := _entangled(place, pipeline):
            place = bounds.meeting_point({place, entangled})
        places.setdefault(place, (pipeline.stage_name(stage), why))
    places = {node: places[node] for node in in_order([pipeline.root], places.__contains__) if node in places}
    jobs = []
    for place, (name, why) in places.items():
        _check_allowed(name, why, options)
        # Only a whole pass fills the sender's cache, which then holds what the receiver gets.
        fills_cache = why == caches.RANDOM_CACHE and not reasons.keys() & in_order(place.inputs)
        jobs.append(_Job(pipeline, place, name, math.inf if fills_cache else bounds.demand[place], options))
    for name, why in places.values():
        _warn(name, why)
    meter = _Meter(options)
    replacements = [job.run(meter) for job in jobs]
    for job, replacement in zip(jobs, replacements, strict=True):
        replacement.spec = job.stage.spec
        job.stage.become(replacement)
        pipeline.recorded.append(job.name)
    for node in pipeline.nodes():
        if node.op != "Const" and any(source.value is None and source.is_stage for source in node.inputs):
            node.value = None  # The sender's stage would run the recorded one again.


def record_all(pipeline: Pipeline, options: WriterOptions) -> None:
    name = pipeline.stage_name(pipeline.root)
    pipeline.root = _Job(pipeline, pipeline.root, name, math.inf, options).run(_Meter(options))
    pipeline.recorded = [name]


def record_iteration(dataset: tf.data.Dataset, options: WriterOptions) -> Pipeline:
    """Records a dataset whose class has an `__iter__` of its own."""
    name, spec, variant = type(dataset).__name__, dataset.element_spec, datasets.variant_of(dataset)
    if options.record != "all":
        _check_allowed(name, "has its own __iter__", options)
        _warn(name, "has its own __iter__")
    meter, library = _Meter(options), Library()
    columns = Columns(spec, meter)
    elements = (specs.to_tensor_list(spec, specs.normalize_element(element, spec)) for element in dataset)
    meter.consume(name, None, elements, columns.append)
    return Pipeline(
        _with_options_of(variant, columns, library), library, spec, recorded=[name], recorded_counts=[columns.count]
    )


def settle_open_streams(pipeline: Pipeline, reasons: dict[Node, str], sender: tf.Tensor) -> None:
    """Deals with an unseeded `Dataset.random` whose seeds no iterator shows before it runs."""
    nodes = pipeline.nodes()
    if not any(map(randomness.is_open_stream, in_order([pipeline.root], reasons.__contains__))):
        return
    if running.cardinality(sender) != tf.data.INFINITE_CARDINALITY and not any(
        randomness.varies(node, pipeline.library) for node in nodes
    ):
        pipeline.root.value = sender
        reasons[pipeline.root] = "follows an unseeded Dataset.random or sample_from_datasets whose seeds are hidden"
    # With other unseeded randomness, no two passes agree on the sender's side either.
    elif set(randomness.unseeded_ops(nodes, pipeline.library)) <= {"RandomDataset"}:
        warn(
            "An unseeded Dataset.random or sample_from_datasets comes before a shuffle or a concatenate, which hides "
            "the seeds that it drew. The restored dataset draws its own. Pass seed= to that stage for the same order."
        )


def _check_allowed(name: str, why: str, options: WriterOptions) -> None:
    if options.record == "never":
        raise SerializationError(
            f'The stage {name} {why}, so it cannot travel as a graph, and record="never" forbids storing its output. '
            'Pass record="python", or rewrite the stage with TensorFlow ops.'
        )


def _warn(name: str, why: str) -> None:
    warn(
        f"The stage {name} {why}, so its output is recorded. Recording made one pass over it (a one-shot generator "
        "is now spent) and fixed its randomness.",
        RecordedStageWarning,
    )


def _spec_of(stage: Node) -> Any:
    if stage.spec is not None:
        return stage.spec
    flat = running.flat_specs(stage)
    return tuple(flat) if flat and all(spec.dtype != tf.variant for spec in flat) else None


def _entangled(place: Node, pipeline: Pipeline) -> Node | None:
    """Returns a stage outside the recorded part that would fall out of step with one inside it."""
    inside = set(in_order([place]))
    outside = [node for node in pipeline.nodes() if node not in inside]

    def mutates(stage: Node) -> bool:
        return any(definition.op in ops.MUTATIONS for definition in pipeline.library.inside([stage]))

    def handles(stage: Node) -> set[Node]:
        return {source for source in stage.inputs if source.op == "Const" and source.dtype == ops.RESOURCE}

    def shuffle_seeds(stage: Node) -> Any:
        is_seeded = stage.op in ops.SHUFFLES and randomness.draws_anew(stage) and not randomness.is_unseeded(stage)
        return randomness.seeds(stage) if is_seeded else None

    used = {handle for stage in inside for handle in handles(stage)}
    changed = {handle for stage in inside if handles(stage) and mutates(stage) for handle in handles(stage)}
    seeds = set(map(shuffle_seeds, inside)) - {None}
    for stage in outside:
        if handles(stage) & changed or (handles(stage) & used and mutates(stage)):
            return stage
        # Features and labels are often shuffled apart with one seed, and then zipped.
        if shuffle_seeds(stage) in seeds and Bounds(pipeline).meeting_point({place, stage}).op == "ZipDataset":
            return stage
    return None


class _Meter:
    """Holds all the recordings for one blob to the writer's limits."""

    def __init__(self, options: WriterOptions) -> None:
        self._options = options
        self._name = ""
        self._elements = self._bytes = 0

    def __call__(self, elements: int, size: int) -> None:
        self._elements += elements
        self._bytes += size
        _check_limit(self._name, self._elements, "elements", "max_recorded_elements", self._options)
        _check_limit(self._name, self._bytes, "bytes", "max_serialized_size_bytes", self._options)

    def consume(
        self,
        name: str,
        total: int | None,
        elements: Iterable[list[tf.Tensor]],
        append: Callable[[list[tf.Tensor]], None],
        batched: bool = False,
    ) -> None:
        self._name = name
        with progress(f"Recording {name}", total) as advance:
            for flat in elements:
                count = len(flat[0]) if batched else 1
                self(count, 0)
                append(flat)
                advance(count)


def _check_limit(name: str, amount: float, unit: str, option: str, options: WriterOptions) -> None:
    limit = getattr(options, option)
    if limit is not None and amount > limit:
        raise SizeLimitError(
            f"Recording the stage {name} takes at least {amount} {unit}, and the limit is {option}={limit}. "
            f"If the stage never ends: {_BOUND_IT} Otherwise raise the limit, or pass None."
        )


class _Job:
    """The recording of one stage. Making it checks what can be known before anything runs."""

    def __init__(self, pipeline: Pipeline, stage: Node, name: str, bound: float, options: WriterOptions) -> None:
        self.stage, self.name = stage, name
        self._library, self._counts, self._bound = pipeline.library, pipeline.recorded_counts, bound
        self._spec = _spec_of(stage)
        if self._spec is None:
            raise SerializationError(f'The elements of the stage {name} have no known spec. Pass record="all".')
        self._variant = running.variant_of(stage, pipeline.library)
        size = running.cardinality(self._variant)
        if size == tf.data.INFINITE_CARDINALITY and bound == math.inf:
            raise SerializationError(f"The stage {name} has to be recorded, but it never ends. {_BOUND_IT}")
        known = size != tf.data.UNKNOWN_CARDINALITY
        self._total = int(min(bound, size if size >= 0 else math.inf)) if known else None
        _check_limit(name, self._total or 0, "elements", "max_recorded_elements", options)
        if 0 <= size <= bound:
            self._bound = math.inf  # Only a pass that reaches the end fills a cache.

    def run(self, meter: _Meter) -> Node:
        columns = Columns(self._spec, meter)
        variant, flat = self._variant, columns.flat_specs
        if self._bound < math.inf:
            count = min(self._bound, 2**63 - 1)
            variant = tf.raw_ops.TakeDataset(input_dataset=variant, count=count, **running.structure(flat))
            variant = running.without_lookahead(variant)
        covered = in_order([self.stage])
        tokens = [ops.attr(node, "token").s.decode() for node in self._library.inside(covered) if node.op in ops.PYTHON]
        # A generator may reuse its array, so its elements are copied one by one.
        batch_size = 0 if tokens or any("Random" in node.op for node in covered) else _batch_size(self._spec)
        elements = _batches(variant, flat, batch_size) if batch_size else running.elements(variant, flat)
        append = columns.append_batch if batch_size else columns.append
        with runtime.callback_errors(tokens) as errors:
            try:
                meter.consume(self.name, self._total, elements, append, batched=bool(batch_size))
            except tf.errors.OpError as wrapped:
                own = next((error for error in reversed(errors) if type(error).__name__ in wrapped.message), None)
                if own is None:
                    raise
                raise own from own.__cause__
        self._counts.append(columns.count)
        return _with_options_of(self._variant, columns, self._library)


def _batch_size(element_spec: Any) -> int:
    """Returns how many elements to fetch at once; 0 unless their size is fixed."""
    leaves = specs.flatten(element_spec)
    for leaf in leaves:
        if not (isinstance(leaf, tf.TensorSpec) and leaf.shape.is_fully_defined() and leaf.dtype in tensors.RAW_DTYPES):
            return 0
    size = sum(leaf.shape.num_elements() * leaf.dtype.size for leaf in leaves)
    return min(_BATCH_BYTES // max(size, 1), 4096)


def _batches(variant: tf.Tensor, flat: list[tf.TensorSpec], size: int) -> Iterator[list[tf.Tensor]]:
    stacked = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in flat]
    batches = tf.raw_ops.BatchDatasetV2(
        input_dataset=variant, batch_size=size, drop_remainder=False, **running.structure(stacked)
    )
    return running.elements(batches, stacked)


def _with_options_of(variant: tf.Tensor, columns: Columns, library: Library) -> Node:
    stage = columns.to_nodes(library)
    options = tf.raw_ops.GetOptions(input_dataset=variant).numpy() if runtime.is_eager(variant) else b""
    if not options:
        return stage
    return make("OptionsDataset", [stage], serialized_options=options, **running.structure(columns.flat_specs))
