"""The one way from a stored client to a dataset.

    bytes --decoding.decode--> client --add the view's steps--> pipeline --instantiation.instantiate--> dataset

A template is a cache of the last two arrows. Clients of rows differ only in their data, so one function that takes the
data as arguments serves them all.
"""

import dataclasses
import functools
import itertools
import weakref
from typing import Any, NamedTuple

import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir.pipeline import Node, Pipeline, constant
from dataset_serialization._graph.read import binding
from dataset_serialization._reader import Allow
from dataset_serialization._rows.table import Table
from dataset_serialization._store.core import arguments, stored
from dataset_serialization._store.core.splits import Split
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.datasets import decoding, instantiation, splitting
from dataset_serialization._store.datasets.decoding import Client, RowsClient
from dataset_serialization._store.datasets.preprocessing import Preprocessing, Step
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
    """Returns how a dataset was loaded, or None if it did not come straight from a store."""
    return _origins.get(dataset)


@dataclasses.dataclass(frozen=True, eq=False)
class Loader:
    """Turns stored clients into datasets.

    Attributes:
        allow: what the stored graphs may do. A function that the caller gave to `preprocess` needs no grant.
        own_spec: the containers that the reader asked for, if any. A preprocessing has them built in.
        steps: the view's splits and preprocessing, in order.
        stand_ins: whether a class of the elements that is not loaded gets a stand-in.
        seed_rules: the version of the rules by which a seed decides values.
        believes_batches: whether to batch rows again as their header says even where that is untrue of them. A round
            of release 2 did, and keeps the values that it had.
    """

    allow: Allow
    own_spec: Any = None
    steps: tuple[Step, ...] = ()
    stand_ins: bool = False
    seed_rules: int = instantiation.LATEST_RULES
    believes_batches: bool = False

    @property
    def last_preprocessing(self) -> Preprocessing | None:
        """The last step that is a preprocessing, if any is. It decides the spec of the elements."""
        return next((step for step in reversed(self.steps) if isinstance(step, Preprocessing)), None)

    def load(self, client_id: str, form: Stored, seed: int | None = None) -> tf.data.Dataset:
        """Returns the client's dataset after the steps. Any error names the client."""
        with arguments.naming(client_id):
            dataset = self.dataset(client_id, decoding.decode(form), seed)
        _origins[dataset] = self.origin(client_id, form, seed)
        return dataset

    def origin(self, client_id: str, form: Stored, seed: int | None) -> Origin:
        """Returns what `origin_of` says of the dataset that `load` returns for these arguments."""
        return Origin(client_id, stored.checksum(form), self.steps, None if seed is None else (seed, self.seed_rules))

    def dataset(self, client_id: str, client: Client, seed: int | None) -> tf.data.Dataset:
        """Returns a decoded client's dataset, in the reader's containers. The caller names the client in errors."""
        dataset = self.restored(client_id, client, seed)
        if self._coerces:
            dataset = coerce_dataset_elements(dataset, self.own_spec)
        # As after any stage, the attributes are gone after a step: `file_paths` would not fit a split.
        return dataset if self.steps else client.traits().give_to(dataset)

    def restored(self, client_id: str, client: Client, seed: int | None) -> tf.data.Dataset:
        """Builds the client's `RestoredDataset`, from a template if one fits it."""
        is_eager, last = tf.executing_eagerly(), self.last_preprocessing
        with runtime.on_host():
            if is_eager and (call := self._template_call(client_id, client, seed)):
                document = client.spec_document()
                spec = last.element_spec if last else codec.decode(document, stand_ins=self._takes_stand_ins)
                return call.dataset(spec)
            pipeline, trusted = self._with_steps(client_id, client)
        try:
            return self._instantiate(pipeline, trusted, seed)
        except tf.errors.OpError as error:
            if last:  # The likely cause is the user's function, so the error stays as TensorFlow raised it.
                raise
            # The bytes have matched their checksum by now, so this is not damage.
            raise SerializationError(
                f"TensorFlow {tf.__version__} cannot build its graph (the writer had {client.writer}): {error.message}"
            ) from error

    def template_variant(self, client_id: str, client: Client, seed: int | None) -> tf.Tensor | None:
        """Returns the variant tensor of `dataset` with no Python object around it, or None if no template fits."""
        with runtime.on_host():
            call = None if self._coerces else self._template_call(client_id, client, seed)
            return call and call.variant()

    def plain_rows(self, client_id: str, client: Client) -> Table | None:
        """Returns the client's elements after the steps as a table, or None if only a pipeline gives them."""
        if isinstance(client, RowsClient) and self.last_preprocessing is None:
            return self._after_first_splits(client_id, client)
        return None

    def pipeline(self, client_id: str, client: Client) -> Pipeline:
        """Returns the client's audited pipeline after the steps, with no seed."""
        with runtime.on_host():
            pipeline, trusted = self._with_steps(client_id, client)
            instantiation.guarded(pipeline, self.allow, trusted)
        return pipeline

    def self_contained_graph(self, client_id: str, form: Stored) -> bytes:
        """Returns the audited graph with every tensor in it, as `DatasetFromGraph` takes it."""
        if any(isinstance(step, Preprocessing) and step.python_stage for step in self.steps):
            raise SerializationError(
                "Its preprocessing calls Python. Give that stage to ClientData.preprocess instead."
            )
        with runtime.on_host():
            pipeline, trusted = self._with_steps(client_id, decoding.decode(form))
            if pipeline.embedded:
                raise SerializationError('One graph cannot hold embedded files. Write it with record="all" instead.')
            pipeline = instantiation.guarded(pipeline, self.allow, trusted)
            pipeline = instantiation.rewritten(pipeline, None, self.seed_rules, bool(self.last_preprocessing))
            return binding.self_contained(pipeline)

    @property
    def _coerces(self) -> bool:
        """Whether the reader's containers are still to be applied. A preprocessing has them built in."""
        return self.own_spec is not None and self.last_preprocessing is None

    @property
    def _takes_stand_ins(self) -> bool:
        """Whether the stored classes may be missing, as they may if the reader never sees them."""
        return self.stand_ins or self.own_spec is not None or self.last_preprocessing is not None

    @functools.cached_property
    def _first_splits(self) -> list[Any]:
        """The splits before any preprocessing. They index a stored table directly."""
        return list(itertools.takewhile(lambda step: isinstance(step, Split), self.steps))

    def _instantiate(self, pipeline: Pipeline, trusted: set[Node], seed: int | None) -> tf.data.Dataset:
        is_preprocessed = self.last_preprocessing is not None
        return instantiation.instantiate(pipeline, self.allow, trusted, seed, self.seed_rules, is_preprocessed)

    def _template_call(self, client_id: str, client: Client, seed: int | None) -> instantiation.TemplateCall | None:
        """Returns the client as a call of a template, or None if it cannot share one with other clients."""
        depth = len(self._first_splits)
        steps = [step for step in self.steps[depth:] if isinstance(step, Preprocessing)]
        has_later_split = depth + len(steps) < len(self.steps)
        if not isinstance(client, RowsClient) or client.is_batched or has_later_split:
            return None
        self._check_steps_fit(client)
        graphs = tuple(step.graph(self.allow, depth + index) for index, step in enumerate(steps))
        table = self._after_first_splits(client_id, client)
        return instantiation.template_call(client.format, table, graphs, client_id, seed, self.seed_rules)

    def _after_first_splits(self, client_id: str, client: RowsClient) -> Table:
        """Returns the client's rows that the splits before any preprocessing keep."""
        table = client.table()
        for side in self._first_splits:
            table = side.apply(client_id, table)
        return table

    def _with_steps(self, client_id: str, client: Client) -> tuple[Pipeline, set[Node]]:
        """Returns the client's pipeline followed by the steps, and those of its nodes that are the caller's own."""
        if isinstance(client, RowsClient):
            table, done = self._after_first_splits(client_id, client), len(self._first_splits)
            shows_batch_size = not done and (self.believes_batches or not client.has_misstated_batches())
            pipeline = client.pipeline_of(table, self._takes_stand_ins, shows_batch_size)
        else:
            pipeline, done = client.pipeline(self.allow, self._takes_stand_ins), 0
        self._check_steps_fit(client)
        trusted: set[Node] = set()
        for depth, step in enumerate(self.steps[done:], done):
            if isinstance(step, Split):
                splitting.check_order_is_fixed(pipeline)
                splitting.keep(pipeline, step.keeps(client_id, self._count(pipeline, trusted)))
            else:
                own_seed = constant(instantiation.own_seed(client_id), tf.int64)
                added = step.graph(self.allow, depth).append_to(pipeline, own_seed)
                trusted.update(added if step.is_own else ())
                pipeline.element_spec = step.element_spec
        return pipeline, trusted

    def _count(self, pipeline: Pipeline, trusted: set[Node]) -> int:
        """Returns the number of the pipeline's elements. It runs a copy, since counting may change variables."""
        clone = pipeline.clone()
        trusted_copies = {copy for node, copy in zip(pipeline.nodes(), clone.nodes(), strict=True) if node in trusted}
        return splitting.count(clone, self._instantiate(clone, trusted_copies, None))

    def _check_steps_fit(self, client: Client) -> None:
        """Raises `ValueError` unless each preprocessing gets the elements that it was traced for."""
        steps = [step for step in self.steps if isinstance(step, Preprocessing)]
        for before, step in zip([None, *steps], steps, strict=False):
            step.check_takes(before.spec_document if before else client.spec_document())


def as_written(client: Client, allow: Allow, stand_ins: bool = False) -> tf.data.Dataset:
    """Returns the client's dataset with no step and no seed. Only those depend on a client's id, so it takes none."""
    return Loader(allow, stand_ins=stand_ins).dataset("", client, None)
