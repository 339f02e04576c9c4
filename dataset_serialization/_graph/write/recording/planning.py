"""Puts the output of the stages that cannot travel in their place, and tells the user.

before: from_generator(g) -> shuffle -> batch
after:  <rows> -> shuffle -> batch
"""

import contextlib
import math
from collections.abc import Iterator

import tensorflow as tf

from dataset_serialization._errors import RecordedStageWarning, SerializationError, warn
from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import ops
from dataset_serialization._graph.ir.pipeline import Node, Pipeline, topological_order
from dataset_serialization._graph.ir.program_index import Consumers
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.capture import from_stages
from dataset_serialization._graph.write.recording import (
    bounds,
    frozen_randomness,
    live_shuffles,
    obstacles,
    places,
    recorder,
)
from dataset_serialization._options import WriterOptions
from dataset_serialization._tensorflow import specs, variants


def record(pipeline: Pipeline, reasons: dict[Node, str], options: WriterOptions) -> None:
    """Records the smallest parts of the pipeline that cover the stages in `reasons`.

    Whatever can be known beforehand is checked for all the parts before the first one runs.
    """
    reasons = dict(reasons)
    moved = live_shuffles.move(pipeline, reasons) if options.record == "python" else live_shuffles.Moved()
    consumers = Consumers(pipeline)
    chosen = places.choose(pipeline, reasons, consumers)
    jobs = [_checked_job(place, pipeline, reasons, options) for place in chosen]
    for place in chosen:
        is_reshuffled = not moved.shuffles.isdisjoint(consumers.of(place.stage))
        _warn(place.name, place.why, options, _extent(place, pipeline), is_reshuffled)
    meter, replacements = recorder.Meter(options), []
    for place, job in zip(chosen, jobs, strict=True):
        with _advising(place.why):
            replacement = job.run(meter)
        count = pipeline.recorded_counts[-1]
        if any(count < moved.counts.get(node, 0) for node in topological_order([place.stage])):
            raise _freezing_error(place.name, place.why, "a seeded shuffle, of whose elements ignore_errors drops some")
        if count == place.bound and not 0 <= job.cardinality <= place.bound:
            flat = specs.flat_tensor_specs(recorder.spec_of(place.stage))
            replacement = bounds.with_end_guard(replacement, int(place.bound), job.cardinality, flat, pipeline.library)
            bounds.keep_errors_in_order(consumers.after([place.stage]))
        replacements.append(replacement)
    for place, replacement in zip(chosen, replacements, strict=True):
        replacement.spec = place.stage.spec
        place.stage.become(replacement)
        pipeline.recorded.append(place.name)
    for node in consumers.after(place.stage for place in chosen):
        node.built = None  # The sender's stage would run the recorded one again.
    live_shuffles.shuffle_row_numbers(pipeline, moved)


def _checked_job(
    place: places.Place, pipeline: Pipeline, reasons: dict[Node, str], options: WriterOptions
) -> recorder.Job:
    """Returns the recording of one part, ready to run, or raises why that part may not be recorded."""
    with _advising(place.why):
        _check_allowed(place.name, place.why, options)
        size = variants.cardinality(evaluation.variant_of(place.stage, pipeline.library))
        if place.is_widened and size == tf.data.INFINITE_CARDINALITY and place.bound == math.inf:
            raise SerializationError(
                f"The stage {place.name} {place.why}, and shares a seed, a random stage or a variable with another "
                f"part of the pipeline. So all up to {pipeline.stage_name(place.stage)} has to be recorded, but it "
                "never ends. Bound it with take(), put repeat() after it, or give each part a seed of its own."
            )
        stage = frozen_randomness.rewound(place.stage, pipeline.library, reasons)
        job = recorder.Job(pipeline, stage, place.name, place.bound, options)
    _check_freezes_nothing(place.name, place.why, place.stage, pipeline, options)
    return job


def _check_freezes_nothing(name: str, why: str, last: Node, pipeline: Pipeline, options: WriterOptions) -> None:
    """Refuses a recording of the stages up to `last` that would fix their randomness, unless the caller allows it."""
    if options.record == "python" and (random := frozen_randomness.first_random_stage(last, pipeline.library)):
        raise _freezing_error(name, why, f"the stage {pipeline.stage_name(random)}")


def _freezing_error(name: str, why: str, random: str) -> SerializationError:
    return SerializationError(
        f"The stage {name} {why}, so its output has to be recorded. That would freeze the randomness of {random}: "
        "every pass would give the same. Put the random stage after the recorded one, or pass "
        'record="frozen" to accept this. In a pickle, enable_pickling(carry_code=True) sends Python functions as code, '
        "and keeps their stages lazy."
    )


def _advice(why: str) -> str:
    """Returns a sentence about `carry_code` if that would keep a stage with this reason lazy, and else nothing."""
    advice = " In a pickle, enable_pickling(carry_code=True) sends the function instead, and keeps the stage lazy."
    return advice if obstacles.is_python(why) else ""


@contextlib.contextmanager
def _advising(why: str) -> Iterator[None]:
    """Adds that sentence to any `SerializationError` that is raised inside."""
    try:
        yield
    except SerializationError as error:
        error.args = (f"{error}{_advice(why)}",)
        raise


def record_all(pipeline: Pipeline, options: WriterOptions) -> None:
    """Replaces the whole pipeline with its elements."""
    name, pipeline.root.spec = pipeline.stage_name(pipeline.root), pipeline.element_spec
    job = recorder.Job(pipeline, frozen_randomness.rewound(pipeline.root, pipeline.library), name, math.inf, options)
    pipeline.root = job.run(recorder.Meter(options))
    pipeline.recorded = [name]


def record_iteration(dataset: tf.data.Dataset, options: WriterOptions) -> Pipeline:
    """Records a dataset whose class has an `__iter__` of its own."""
    name, why = type(dataset).__name__, "has its own __iter__"
    if options.record != "all":
        _check_allowed(name, why, options)
        stages = from_stages.capture(dataset)
        _check_freezes_nothing(name, why, stages.root, stages, options)
        _warn(name, why, options)
    return recorder.record_iteration(dataset, name, options)


def record_hidden_seeds(
    pipeline: Pipeline, reasons: dict[Node, str], sender: tf.Tensor, options: WriterOptions
) -> bool:
    """Deals with an unseeded `Dataset.random` whose seeds no iterator shows before it runs.

    Only a recording of the whole pipeline then has the sender's elements. This asks for one, in `reasons`, if it would
    freeze nothing else. Returns whether the writer has to draw seeds of its own instead.
    """
    nodes = pipeline.nodes()
    varies = any(randomness.varies(node, pipeline.library) for node in nodes)
    if not any(map(randomness.is_unseeded_source, topological_order([pipeline.root], reasons.__contains__))):
        return varies
    has_lazy_python = options.carry_code and not ops.PYTHON.isdisjoint(pipeline.op_names())
    if not (has_lazy_python or varies) and variants.cardinality(sender) != tf.data.INFINITE_CARDINALITY:
        pipeline.root.built = sender
        reasons[pipeline.root] = "follows an unseeded Dataset.random or sample_from_datasets whose seeds are hidden"
        return False
    # With other unseeded randomness, no two passes agree on the sender's side either.
    sources = {node.op for node in nodes if randomness.is_unseeded_source(node)}
    if sources.issuperset(randomness.unseeded_ops(nodes, pipeline.library)):
        warn(
            "An unseeded Dataset.random or sample_from_datasets meets a shuffle, a concatenate or a generator, which "
            "hides the seeds that it drew. The writer draws others, so all copies agree with each other, but not with "
            "this dataset. Pass seed= to that stage for the same order."
        )
    return True


def _check_allowed(name: str, why: str, options: WriterOptions) -> None:
    """Raises `SerializationError` under `record="never"`."""
    if options.record == "never":
        raise SerializationError(
            f'The stage {name} {why}, so it cannot travel as a graph, and record="never" forbids storing its output. '
            'Pass record="python", or rewrite the stage with TensorFlow ops.'
        )


def _extent(place: places.Place, pipeline: Pipeline) -> str:
    """Names the end of a recording that covers later stages too, since those no longer run at the receiver."""
    if place.stage is place.obstacle:
        return ""
    reason = ", as they share a seed, a random stage or a variable" if place.is_widened else ""
    return f", with all up to {pipeline.stage_name(place.stage)}{reason}"


def _warn(name: str, why: str, options: WriterOptions, extent: str = "", is_reshuffled: bool = False) -> None:
    """Issues the `RecordedStageWarning` for one recorded part."""
    if options.record == "frozen":
        effect = "and fixed its randomness."
    else:
        effect = "and fixed any randomness in its Python code."
    if is_reshuffled:
        effect += (
            " The shuffle before it stays live, and now shuffles the recorded results. That is right only if the "
            "function depends on nothing but its element."
        )
    warn(
        f"The stage {name} {why}, so its output is recorded{extent}. Recording made one pass over it (a one-shot "
        f"generator is now spent) {effect}{_advice(why)}",
        RecordedStageWarning,
    )
