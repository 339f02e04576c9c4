"""`Loader`: takes a client through a view's splits and preprocessing, under a seed."""

import dataclasses
import functools
import itertools
import weakref
from typing import Any, NamedTuple

import tensorflow as tf

from dataset_serialization import _reader
from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.analysis import file_names
from dataset_serialization._graph.loading import binding
from dataset_serialization._graph.model import restored
from dataset_serialization._graph.model.pipeline import Node, Pipeline, constant
from dataset_serialization._reader import Allow
from dataset_serialization._rows.table import Table
from dataset_serialization._store import arguments, stored, stored_rows
from dataset_serialization._store.datasets import batches, decoding, empty_shuffles, seeding, splitting, templates
from dataset_serialization._store.datasets.preprocessing import Preprocessing, Step
from dataset_serialization._store.splits import Split
from dataset_serialization._store.stored import Stored
from dataset_serialization._store.stored_rows import RowsFormat
from dataset_serialization._structure import codec
from dataset_serialization._structure.coercion import coerce_dataset_elements
from dataset_serialization._tensorflow import runtime


class Origin(NamedTuple):
    """How a dataset was loaded from a store. `pin_round` compares that with how it would be replayed.

    Attributes:
        checksum: of the client's stored form.
        seeding: the client's seed and the version of the rules, or None.
    """

    client_id: str
    checksum: bytes
    steps: tuple[Step, ...]
    seeding: tuple[int, int] | None


_origins: "weakref.WeakKeyDictionary[tf.data.Dataset, Origin]" = weakref.WeakKeyDictionary()


def origin_of(dataset: tf.data.Dataset) -> Origin | None:
    """Returns None for a dataset that did not come straight from a store."""
    return _origins.get(dataset)


@dataclasses.dataclass(frozen=True, eq=False)
class Loader:
    """Turns stored clients into datasets.

    Attributes:
        allow: what the stored graphs may do. A function that the caller gave to `preprocess` needs no grant.
        own_spec: the containers that the reader asked for, if any. A preprocessing has them built in.
        stand_ins: whether a class of the elements that is not loaded gets a stand-in.
        seed_rules: the version of the rules by which a seed decides values.
        believes_batches: whether to batch rows again as their header says even where that is untrue of them. A round
            of release 2 did, and keeps the values that it had.
    """

    allow: Allow
    own_spec: Any = None
    steps: tuple[Step, ...] = ()
    stand_ins: bool = False
    seed_rules: int = seeding.LATEST_RULES
    believes_batches: bool = False

    @property
    def last_preprocessing(self) -> Preprocessing | None:
        return next((step for step in reversed(self.steps) if isinstance(step, Preprocessing)), None)

    def load(self, client_id: str, client: Stored, seed: int | None = None) -> tf.data.Dataset:
        """Returns the client's dataset after the steps. Any error names the client."""
        with arguments.naming(client_id):
            dataset = self._dataset(client_id, client, seed)
            dataset = coerce_dataset_elements(dataset, self.own_spec) if self._coerces else dataset
            # As after any stage, the attributes are gone after a step: `file_paths` would not fit a split.
            dataset = dataset if self.steps else decoding.traits_of(client).give_to(dataset)
        _origins[dataset] = self.origin(client_id, client, seed)
        return dataset

    def origin(self, client_id: str, client: Stored, seed: int | None) -> Origin:
        """Returns what `origin_of` says of the dataset that `load` returns for these arguments."""
        return Origin(client_id, stored.checksum(client), self.steps, None if seed is None else (seed, self.seed_rules))

    def shared_variant(self, client_id: str, client: Stored, seed: int | None) -> tf.Tensor | None:
        """Returns the variant of what `load` does, if one iterator can run any number of such clients."""
        with arguments.naming(client_id), runtime.on_host():
            call = None if self._coerces else self._call(client_id, client, seed)
            return call and call.variant()

    def built_pipeline(self, client_id: str, client: Stored, seed: int | None) -> Pipeline:
        """Builds the dataset, so that it raises whatever `load` would, and returns the pipeline that would run."""
        with arguments.naming(client_id):
            return restored.pipeline_of(self._dataset(client_id, client, seed))

    def pipeline(self, client_id: str, client: Stored) -> Pipeline:
        """Returns the client's audited pipeline after the steps, with no seed."""
        with runtime.on_host():
            pipeline, own_nodes = self._joined(client_id, client)
            self._guarded(pipeline, own_nodes)
        return pipeline

    def self_contained_graph(self, client_id: str, client: Stored) -> bytes:
        """Returns the audited graph with every tensor in it, as `DatasetFromGraph` takes it."""
        if any(isinstance(step, Preprocessing) and step.python_stage for step in self.steps):
            raise SerializationError(
                "Its preprocessing calls Python. Give that stage to ClientData.preprocess instead."
            )
        with runtime.on_host():
            pipeline, own_nodes = self._joined(client_id, client)
            if pipeline.embedded:
                raise SerializationError('One graph cannot hold embedded files. Write it with record="all" instead.')
            return binding.self_contained(self._runnable(self._guarded(pipeline, own_nodes), None))

    @property
    def _coerces(self) -> bool:
        return self.own_spec is not None and self.last_preprocessing is None

    @property
    def _takes_stand_ins(self) -> bool:
        return self.stand_ins or self.own_spec is not None or self.last_preprocessing is not None

    @functools.cached_property
    def _first_splits(self) -> list[Any]:
        """The splits before any preprocessing. They index a stored table directly."""
        return list(itertools.takewhile(lambda step: isinstance(step, Split), self.steps))

    def _dataset(self, client_id: str, client: Stored, seed: int | None) -> Any:
        """Returns a `RestoredDataset`: from a template where there is one, and otherwise from the whole pipeline."""
        is_eager, last = tf.executing_eagerly(), self.last_preprocessing
        with runtime.on_host():
            if is_eager and (call := self._call(client_id, client, seed)):
                document = decoding.spec_document(client)
                return call.dataset(
                    last.element_spec if last else codec.decode(document, stand_ins=self._takes_stand_ins)
                )
            joined, own_nodes = self._joined(client_id, client)
            checked = self._guarded(joined, own_nodes)
            pipeline = self._runnable(joined, seed)
            guarded = pipeline if checked is joined else self._runnable(checked, seed)
        # With preprocessing, the likely cause of an error is the user's function, so it stays as TensorFlow raised it.
        return binding.bind(pipeline, guarded) if last else decoding.bind(pipeline, guarded, client)

    def _runnable(self, pipeline: Pipeline, seed: int | None) -> Pipeline:
        """Applies the last rewrites. With no seed, it changes `pipeline` itself."""
        if seed is not None:
            pipeline = seeding.with_seed(pipeline, seed, self.seed_rules)
        if self.last_preprocessing:
            empty_shuffles.allow(pipeline)
        return pipeline

    def _call(self, client_id: str, client: Stored, seed: int | None) -> templates.Call | None:
        """Returns the client as a call of a template, or None if it cannot share one with other clients."""
        rows_format, depth = stored_rows.of_graph(client.graph), len(self._first_splits)
        steps = [step for step in self.steps[depth:] if isinstance(step, Preprocessing)]
        if rows_format is None or batches.FIELD in rows_format.header or depth + len(steps) < len(self.steps):
            return None
        self._check_steps_fit(client)
        graphs = tuple(step.graph(self.allow, depth + index) for index, step in enumerate(steps))
        table = self._table(client_id, client, rows_format)
        return templates.call_for(rows_format, table, graphs, client_id, seed, self.seed_rules)

    def _table(self, client_id: str, client: Stored, rows_format: RowsFormat) -> Table:
        table = decoding.table_of(rows_format, client)
        for side in self._first_splits:
            table = side.apply(client_id, table)
        return table

    def _joined(self, client_id: str, client: Stored) -> tuple[Pipeline, set[Node]]:
        """Returns the client's pipeline followed by the steps, and those of its nodes that are the caller's own."""
        if rows_format := stored_rows.of_graph(client.graph):
            table, done = self._table(client_id, client, rows_format), len(self._first_splits)
            shows_batch_size = not done and (self.believes_batches or not batches.are_misstated(rows_format, table))
            pipeline = decoding.rows_pipeline(rows_format, table, self._takes_stand_ins, shows_batch_size)
        else:
            pipeline, done = decoding.to_pipeline(client, self.allow, self._takes_stand_ins), 0
        self._check_steps_fit(client)
        own_nodes: set[Node] = set()
        for depth, step in enumerate(self.steps[done:], done):
            if isinstance(step, Split):
                splitting.check_order_is_fixed(pipeline)
                splitting.keep(pipeline, step.keeps(client_id, self._count(pipeline, own_nodes)))
            else:
                own_seed = constant(seeding.own_seed(client_id), tf.int64)
                added = step.graph(self.allow, depth).append_to(pipeline, own_seed)
                own_nodes.update(added if step.is_own else ())
                pipeline.element_spec = step.element_spec
        return pipeline, own_nodes

    def _count(self, pipeline: Pipeline, own_nodes: set[Node]) -> int:
        """Returns the number of the pipeline's elements. It runs a copy, since counting may change variables."""
        copy = pipeline.clone()
        own_copies = {twin for node, twin in zip(pipeline.nodes(), copy.nodes(), strict=True) if node in own_nodes}
        copy = self._runnable(copy, None)
        return splitting.count(copy, binding.bind(copy, self._guarded(copy, own_copies)))

    def _check_steps_fit(self, client: Stored) -> None:
        steps = [step for step in self.steps if isinstance(step, Preprocessing)]
        for before, step in zip([None, *steps], steps, strict=False):
            step.check_takes(before.spec_document if before else decoding.spec_document(client))

    def _guarded(self, pipeline: Pipeline, own_nodes: set[Node]) -> Pipeline:
        """Audits the files that the pipeline opens, and returns it with the policy's checks.

        Each part has passed the audit alone, but only the whole shows which names reach the ops that open files.
        """
        return _reader.approve_joined(pipeline, self.allow, own_nodes) if file_names.opens_files(pipeline) else pipeline
