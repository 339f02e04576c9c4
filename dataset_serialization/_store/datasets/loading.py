"""`Loader`: takes a client through a view's splits and preprocessing, under a seed."""

import dataclasses
import functools
import itertools
from typing import Any

import tensorflow as tf

from dataset_serialization import _reader
from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.loading import binding
from dataset_serialization._graph.model import ops
from dataset_serialization._graph.model.pipeline import Pipeline, constant
from dataset_serialization._options import Policy
from dataset_serialization._rows.table import Table
from dataset_serialization._store import arguments, stored_rows
from dataset_serialization._store.datasets import (
    batches,
    decoding,
    preprocessing,
    seeding,
    splitting,
    step_graphs,
    templates,
)
from dataset_serialization._store.datasets.preprocessing import Preprocessing, Step
from dataset_serialization._store.source import Pin
from dataset_serialization._store.splits import Split
from dataset_serialization._store.stored import Stored
from dataset_serialization._store.stored_rows import RowsFormat
from dataset_serialization._structure import codec
from dataset_serialization._structure.coercion import coerce_dataset_elements
from dataset_serialization._tensorflow import runtime


@dataclasses.dataclass(frozen=True, eq=False)
class Loader:
    """Attributes:
    own_spec: the containers that the reader asked for, if any. A preprocessing has them built in.
    stand_ins: whether a class of the elements that is not loaded gets a stand-in.
    """

    allow: Policy
    own_spec: Any = None
    steps: tuple[Step, ...] = ()
    stand_ins: bool = False

    @property
    def last_preprocessing(self) -> Preprocessing | None:
        return next((step for step in reversed(self.steps) if isinstance(step, Preprocessing)), None)

    def for_pin(self, pin: Pin) -> "Loader":
        """A round that was pinned from a view is replayed with none of the user's code."""
        steps = tuple(map(preprocessing.from_stored, pin.steps))
        return dataclasses.replace(self, steps=steps, stand_ins=self.stand_ins or pin.seed is not None)

    def load(self, client_id: str, client: Stored, seed: int | None = None) -> tf.data.Dataset:
        with arguments.naming(client_id):
            dataset = self._dataset(client_id, client, seed)
            dataset = coerce_dataset_elements(dataset, self.own_spec) if self._coerces else dataset
            # As after any stage, the attributes are gone after a step: `file_paths` would not fit a split.
            return dataset if self.steps else decoding.traits_of(client).give_to(dataset)

    def shared_variant(self, client_id: str, client: Stored, seed: int | None) -> tf.Tensor | None:
        """Returns the variant of what `load` does, if one iterator can run any number of such clients."""
        with arguments.naming(client_id), runtime.on_host():
            call = None if self._coerces else self._call(client_id, client, seed)
            return call and call.variant()

    def self_contained_graph(self, client_id: str, client: Stored) -> bytes:
        """Returns the audited graph with every tensor in it, as `DatasetFromGraph` takes it."""
        if any(isinstance(step, Preprocessing) and step.python_stage for step in self.steps):
            raise SerializationError(
                "Its preprocessing calls Python. Give that stage to ClientData.preprocess instead."
            )
        with runtime.on_host():
            pipeline = self._pipeline(client_id, client)
            if pipeline.embedded:
                raise SerializationError('One graph cannot hold embedded files. Write it with record="all" instead.')
            return binding.self_contained(self._guarded(pipeline))

    @property
    def _coerces(self) -> bool:
        return self.own_spec is not None and self.last_preprocessing is None

    @property
    def _takes_stand_ins(self) -> bool:
        return self.stand_ins or self.own_spec is not None or self.last_preprocessing is not None

    @functools.cached_property
    def _first_splits(self) -> list[Any]:
        """They choose among a client's rows, with no stage."""
        return list(itertools.takewhile(lambda step: isinstance(step, Split), self.steps))

    def _dataset(self, client_id: str, client: Stored, seed: int | None) -> tf.data.Dataset:
        is_eager, last = tf.executing_eagerly(), self.last_preprocessing
        with runtime.on_host():
            if is_eager and (call := self._call(client_id, client, seed)):
                document = decoding.spec_document(client)
                return call.dataset(
                    last.element_spec if last else codec.decode(document, stand_ins=self._takes_stand_ins)
                )
            pipeline = self._pipeline(client_id, client)
            guarded = self._guarded(pipeline)
            if seed is not None:
                seeded = seeding.with_seed(pipeline, seed)
                pipeline, guarded = seeded, seeded if guarded is pipeline else seeding.with_seed(guarded, seed)
        return _reader.bind(pipeline, guarded, decoding.writer_of(client))

    def _call(self, client_id: str, client: Stored, seed: int | None) -> templates.Call | None:
        rows_format, depth = stored_rows.of_graph(client.graph), len(self._first_splits)
        steps = [step for step in self.steps[depth:] if isinstance(step, Preprocessing)]
        if rows_format is None or batches.FIELD in rows_format.header or depth + len(steps) < len(self.steps):
            return None
        self._check_steps_fit(client)
        graphs = tuple(step.graph(self.allow, depth + index) for index, step in enumerate(steps))
        return templates.call_for(rows_format, self._table(client_id, client, rows_format), graphs, client_id, seed)

    def _table(self, client_id: str, client: Stored, rows_format: RowsFormat) -> Table:
        table = decoding.table_of(rows_format, client)
        for side in self._first_splits:
            table = side.apply(client_id, table)
        return table

    def _pipeline(self, client_id: str, client: Stored) -> Pipeline:
        if rows_format := stored_rows.of_graph(client.graph):
            table, done = self._table(client_id, client, rows_format), len(self._first_splits)
            shows_batch_size = not done and not batches.are_misstated(rows_format, table)
            pipeline = decoding.rows_pipeline(rows_format, table, self._takes_stand_ins, shows_batch_size)
        else:
            pipeline, done = decoding.to_pipeline(client, self.allow, self._takes_stand_ins), 0
        self._check_steps_fit(client)
        for depth, step in enumerate(self.steps[done:], done):
            if isinstance(step, Split):
                splitting.check_order_is_fixed(pipeline)
                copy = pipeline.clone()  # Counting may change its variables.
                count = splitting.count(copy, binding.bind(copy, self._guarded(copy)))
                splitting.keep(pipeline, step.keeps(client_id, count))
            else:
                step.graph(self.allow, depth).append_to(pipeline, constant(seeding.own_seed(client_id), tf.int64))
                pipeline.element_spec = step.element_spec
        return pipeline

    def _check_steps_fit(self, client: Stored) -> None:
        steps = [step for step in self.steps if isinstance(step, Preprocessing)]
        for before, step in zip([None, *steps], steps, strict=False):
            step.check_takes(before.spec_document if before else decoding.spec_document(client))

    def _guarded(self, pipeline: Pipeline) -> Pipeline:
        """Each part has passed the audit alone. Together they show which names reach the ops that open files."""
        if pipeline.op_names().isdisjoint(ops.PATH_INPUTS):
            return pipeline
        return step_graphs.approve(pipeline, self.allow, "", has_own_python=True).guarded(self.allow)
