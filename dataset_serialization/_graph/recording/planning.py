"""Puts the output of the stages that cannot travel in their place, and tells the user."""

import contextlib
import math
from collections.abc import Iterator

import tensorflow as tf

from dataset_serialization._errors import RecordedStageWarning, SerializationError, warn
from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.analysis.consumers import Consumers
from dataset_serialization._graph.model import evaluation, ops
from dataset_serialization._graph.model.pipeline import Node, Pipeline, in_order
from dataset_serialization._graph.recording import guard, obstacles, places, recorder
from dataset_serialization._options import WriterOptions
from dataset_serialization._tensorflow import notes, specs, variants

# The variants of seeded reshuffles whose first epoch a recording has used.
_advanced: notes.Notes[bool] = notes.Notes()


def record(pipeline: Pipeline, reasons: dict[Node, str], options: WriterOptions) -> None:
    """Records the smallest parts of the pipeline that cover the stages in `reasons`."""
    consumers = Consumers(pipeline)
    chosen = places.choose(pipeline, reasons, consumers)
    jobs, sizes = [], []
    for place in chosen:
        with _advising(place.why):
            _check_allowed(place.name, place.why, options)
            sizes.append(variants.cardinality(evaluation.variant_of(place.stage, pipeline.library)))
            if place.is_widened and sizes[-1] == tf.data.INFINITE_CARDINALITY and place.bound == math.inf:
                raise SerializationError(
                    f"The stage {place.name} {place.why}, and shares a seed, a random stage or a variable with another "
                    f"part of the pipeline. So all up to {pipeline.stage_name(place.stage)} has to be recorded, but it "
                    "never ends. Bound it with take(), put repeat() after it, or give each part a seed of its own."
                )
            jobs.append(recorder.Job(pipeline, place.stage, place.name, place.bound, options))
    for place in chosen:
        _warn(place.name, place.why, _extent(place, pipeline))
    _note_epochs([place.stage for place in chosen], consumers)
    meter, replacements = recorder.Meter(options), []
    for place, job, size in zip(chosen, jobs, sizes, strict=True):
        with _advising(place.why):
            replacement = job.run(meter)
        if pipeline.recorded_counts[-1] == place.bound and not 0 <= size <= place.bound:
            flat = specs.flat_tensor_specs(recorder.spec_of(place.stage))
            replacement = guard.after(replacement, int(place.bound), size, flat, pipeline.library)
            guard.keep_errors_in_order(consumers.after([place.stage]))
        replacements.append(replacement)
    for place, replacement in zip(chosen, replacements, strict=True):
        replacement.spec = place.stage.spec
        place.stage.become(replacement)
        pipeline.recorded.append(place.name)
    for node in consumers.after(place.stage for place in chosen):
        node.built = None  # The sender's stage would run the recorded one again.


def _advice(why: str) -> str:
    advice = " In a pickle, enable_pickling(carry_code=True) sends the function instead, and keeps the stage lazy."
    return advice if obstacles.is_python(why) else ""


@contextlib.contextmanager
def _advising(why: str) -> Iterator[None]:
    try:
        yield
    except SerializationError as error:
        error.args = (f"{error}{_advice(why)}",)
        raise


def _note_epochs(stages: list[Node], consumers: Consumers) -> None:
    """Warns if recording the stages starts a later epoch than another recording got."""
    holders = []
    for node in in_order(stages, lambda node: node.op in ops.KEEPING_VALUES):
        if randomness.has_epochs(node):
            while node.built is None and consumers.of(node):
                node = consumers.of(node)[0]
            holders += [] if node.built is None else [node.built]
    if any(holder in _advanced for holder in holders):
        warn(
            "The pipeline has a seeded reshuffle that an earlier recording has advanced, so this one gets a later "
            "epoch, in another order: shards or splits of it would overlap. Pass reshuffle_each_iteration=False to "
            "the shuffle, or build it anew for each write."
        )
    for holder in holders:
        _advanced[holder] = True


def record_all(pipeline: Pipeline, options: WriterOptions) -> None:
    name, pipeline.root.spec = pipeline.stage_name(pipeline.root), pipeline.element_spec
    job = recorder.Job(pipeline, pipeline.root, name, math.inf, options)
    _note_epochs([pipeline.root], Consumers(pipeline))
    pipeline.root = job.run(recorder.Meter(options))
    pipeline.recorded = [name]


def record_iteration(dataset: tf.data.Dataset, options: WriterOptions) -> Pipeline:
    """Records a dataset whose class has an `__iter__` of its own."""
    name = type(dataset).__name__
    if options.record != "all":
        _check_allowed(name, "has its own __iter__", options)
        _warn(name, "has its own __iter__")
    return recorder.record_iteration(dataset, name, options)


def record_hidden_seeds(
    pipeline: Pipeline, reasons: dict[Node, str], sender: tf.Tensor, options: WriterOptions
) -> None:
    """Deals with an unseeded `Dataset.random` whose seeds no iterator shows before it runs."""
    nodes = pipeline.nodes()
    if not any(map(randomness.is_unseeded_source, in_order([pipeline.root], reasons.__contains__))):
        return
    has_lazy_python = options.carry_code and not ops.PYTHON.isdisjoint(pipeline.op_names())
    must_stay_lazy = has_lazy_python or any(randomness.varies(node, pipeline.library) for node in nodes)
    if not must_stay_lazy and variants.cardinality(sender) != tf.data.INFINITE_CARDINALITY:
        pipeline.root.built = sender
        reasons[pipeline.root] = "follows an unseeded Dataset.random or sample_from_datasets whose seeds are hidden"
    # With other unseeded randomness, no two passes agree on the sender's side either.
    elif set(randomness.unseeded_ops(nodes, pipeline.library)) <= {"RandomDataset"}:
        warn(
            "An unseeded Dataset.random or sample_from_datasets meets a shuffle, a concatenate or a generator, which "
            "hides the seeds that it drew. The copy draws its own. Pass seed= to that stage for the same order."
        )


def _check_allowed(name: str, why: str, options: WriterOptions) -> None:
    if options.record == "never":
        raise SerializationError(
            f'The stage {name} {why}, so it cannot travel as a graph, and record="never" forbids storing its output. '
            'Pass record="python", or rewrite the stage with TensorFlow ops.'
        )


def _extent(place: places.Place, pipeline: Pipeline) -> str:
    """Names the end of a recording that covers later stages too, since it fixes their randomness as well."""
    if place.stage is place.obstacle:
        return ""
    reason = ", as they share a seed, a random stage or a variable" if place.is_widened else ""
    return f", with all up to {pipeline.stage_name(place.stage)}{reason}"


def _warn(name: str, why: str, extent: str = "") -> None:
    warn(
        f"The stage {name} {why}, so its output is recorded{extent}. Recording made one pass over it (a one-shot "
        f"generator is now spent) and fixed its randomness.{_advice(why)}",
        RecordedStageWarning,
    )
