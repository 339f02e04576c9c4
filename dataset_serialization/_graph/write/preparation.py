"""Turns a dataset into a pipeline that means the same in any process. `PASSES` lists the steps in their order.

A captured pipeline still leans on the sender's process: on seeds that it drew, its number of cores, its Python
functions, its working folder, and its tables and variables. Each pass removes one such tie, in place. A pass first
looks at the names of the ops, so that a small pipeline pays almost nothing for those that it does not need.
"""

import dataclasses

import tensorflow as tf

from dataset_serialization._graph import nested_graphs
from dataset_serialization._graph.analysis import effects, randomness
from dataset_serialization._graph.ir import ops, passes, stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline
from dataset_serialization._graph.write import carried_code, cycle_lengths, files, seeds
from dataset_serialization._graph.write.capture import from_stages, resources
from dataset_serialization._graph.write.recording import obstacles, plain_rows, planning
from dataset_serialization._options import WriterOptions
from dataset_serialization._tensorflow import datasets


@dataclasses.dataclass
class _Write:
    """What the passes share.

    Attributes:
        sender: the variant of the sender's own dataset. A dataset of a `tf.compat.v1` graph has none.
        op_names: the ops of the captured pipeline, with those in its functions.
        captured: the tables, variables and tokenizers that it uses.
        code: its Python functions, if they travel as code.
        reasons: for each stage that cannot travel, what it does.
    """

    options: WriterOptions
    sender: tf.Tensor | None
    op_names: set[str]
    captured: resources.Resources = dataclasses.field(default_factory=dict)
    code: carried_code.Code | None = None
    reasons: dict[Node, str] = dataclasses.field(default_factory=dict)


def prepare(dataset: tf.data.Dataset, options: WriterOptions) -> Pipeline:
    """Captures a dataset, and runs the passes that its options call for."""
    if datasets.overrides_iteration(dataset):  # Its stages say nothing about its elements.
        pipeline = planning.record_iteration(dataset, options)
        return passes.run([_store_as_columns], pipeline, _Write(options, None, set()))
    pipeline = from_stages.capture(dataset)
    chosen = PASSES_OF_RECORD_ALL if options.record == "all" else PASSES
    return passes.run(chosen, pipeline, _Write(options, pipeline.root.built, pipeline.op_names()))


def _inline_graphs(pipeline: Pipeline, write: _Write) -> None:
    """Brings the stages of a serialized graph into view, for all later passes.

    before: DatasetFromGraph(<bytes>)
    after:  range(3) -> map(f)
    """
    if ops.FROM_GRAPH in write.op_names:
        nested_graphs.inline(pipeline)
        write.op_names = pipeline.op_names()


def _find_resources(pipeline: Pipeline, write: _Write) -> None:
    """Finds what each handle stands for, and gives the stages that share a resource one node for it.

    before: map(f, <handle 1>) -> map(g, <handle 2 of the same table>)
    after:  map(f, <handle 1>) -> map(g, <handle 1>)
    """
    write.captured = resources.find(pipeline)


def _pin_seeds(pipeline: Pipeline, write: _Write) -> None:
    """Writes down the seeds that an unseeded stage drew once and keeps.

    before: shuffle(seed=0, seed2=0, reshuffle_each_iteration=False)
    after:  shuffle(seed=8141..., seed2=-3027..., reshuffle_each_iteration=False)
    """
    if not write.op_names.isdisjoint(randomness.SEEDED_STAGES):
        seeds.pin(pipeline)


def _pin_cycle_lengths(pipeline: Pipeline, write: _Write) -> None:
    """Writes down the cycle length that the sender's number of cores gives.

    before: interleave(f, cycle_length=AUTOTUNE)
    after:  interleave(f, cycle_length=8)
    """
    if not write.op_names.isdisjoint(cycle_lengths.OPS):
        cycle_lengths.pin(pipeline)


def _find_obstacles(pipeline: Pipeline, write: _Write) -> None:
    """Lists the stages that cannot travel, and changes nothing. A function that can be pickled is no obstacle."""
    if write.options.carry_code and not write.op_names.isdisjoint(ops.PYTHON):
        write.code = carried_code.Code(pipeline, write.captured)
    write.reasons = obstacles.find(pipeline, write.captured, write.code.failures if write.code else None)


def _settle_hidden_seeds(pipeline: Pipeline, write: _Write) -> None:
    """Deals with each unseeded `Dataset.random` that `_pin_seeds` did not reach.

    before: random(seed=0, seed2=0) -> shuffle
    after:  random(seed=<drawn by the writer>) -> shuffle

    If a recording would freeze nothing else, it asks for one instead, as only that has the sender's own elements.
    """
    if write.op_names.isdisjoint(stage_table.RANDOM):
        return
    if write.sender is None or planning.record_hidden_seeds(pipeline, write.reasons, write.sender, write.options):
        seeds.draw_hidden(pipeline, write.reasons)


def _record(pipeline: Pipeline, write: _Write) -> None:
    """Runs the stages that cannot travel, and puts their elements in their place.

    before: from_generator(g) -> shuffle -> batch
    after:  <rows> -> shuffle -> batch
    """
    if write.reasons:
        planning.record(pipeline, write.reasons, write.options)


def _settle_files(pipeline: Pipeline, write: _Write) -> None:
    """Makes each path lead to the same file from any working folder, or to an embedded copy.

    before: TextLineDataset("a.txt")
    after:  TextLineDataset(absolute_path("a.txt")), or TextLineDataset(embedded_path("a.txt"))
    """
    if not (write.op_names.isdisjoint(ops.PATH_INPUTS) and write.op_names.isdisjoint(effects.FILE_ATTRS)):
        files.embed_or_make_absolute(pipeline, write.options)


def _copy_resources(pipeline: Pipeline, write: _Write) -> None:
    """Replaces each handle with the ops that build a copy. It follows the recordings, which may change a variable.

    before: map(f, <handle>)
    after:  map(f, AnonymousHashTable() filled with the keys and values)
    """
    resources.copy_in(pipeline, write.captured)


def _attach_code(pipeline: Pipeline, write: _Write) -> None:
    """Points each call of a Python function at that function's place in the pickle.

    before: PyFunc(token="pyfunc_17")
    after:  PyFunc(token="carried_0")
    """
    if write.code:
        write.code.attach()


def _store_as_columns(pipeline: Pipeline, write: _Write) -> None:
    """Stores ragged and sparse slices as plain arrays, which can be mapped and need no TensorFlow to be read.

    before: from_tensor_slices(<one variant for each row>)
    after:  range(n) -> map(cut a row out of <offsets> and <values>)
    """
    plain_rows.store_as_columns(pipeline)


def _pin_seeds_for_rewinding(pipeline: Pipeline, write: _Write) -> None:
    """Does the work of `_pin_seeds` and `_settle_hidden_seeds`, if the pipeline has a seeded reshuffle.

    `_record_all` then builds the stages anew to start at the first epoch, and they must not draw other seeds.
    """
    if any(map(randomness.has_epochs, pipeline.nodes())):
        seeds.pin(pipeline)
        seeds.draw_hidden(pipeline)


def _record_all(pipeline: Pipeline, write: _Write) -> None:
    """Runs the whole pipeline once, and puts its elements in its place.

    before: range(3) -> map(f) -> batch(2)
    after:  <rows>
    """
    planning.record_all(pipeline, write.options)


PASSES: tuple[passes.Pass, ...] = (
    _inline_graphs,
    _find_resources,
    _pin_seeds,
    _pin_cycle_lengths,
    _find_obstacles,
    _settle_hidden_seeds,
    _record,
    _settle_files,
    _copy_resources,
    _attach_code,
    _store_as_columns,
)
PASSES_OF_RECORD_ALL: tuple[passes.Pass, ...] = (_pin_seeds_for_rewinding, _record_all, _store_as_columns)
