"""Finds the tables, variables and tokenizers behind a pipeline's handles, and replaces each with a copy.

    before: map(f, <handle of the sender's table>)
    after:  map(f, AnonymousHashTable() filled with the keys and values)

A handle says little about its resource, so each class here first has to find out what kind it has before it.
"""

import dataclasses
import itertools
import re
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir import build, handles, ops
from dataset_serialization._graph.ir.pipeline import Library, Node, Origin, Pipeline, constant, make
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.capture import whole_graph
from dataset_serialization._tensorflow import protos, tensors


@dataclasses.dataclass
class Variable:
    """A variable of the sender's."""

    handle: tf.Tensor
    dtype: tf.DType
    shape: tf.TensorShape
    is_mutable = True

    def read(self) -> tf.Tensor:
        try:
            return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        except tf.errors.OpError as error:
            raise SerializationError(f"A variable of the pipeline cannot be read: {error.message}") from error

    def to_nodes(self) -> Node:
        """Returns nodes that build a variable with the present value."""
        variable = make("VarHandleOp", dtype=self.dtype, shape=self.shape)
        handles.make_anonymous(variable)
        ready = make("Identity", [variable], T=tf.resource)
        ready.controls = [make("AssignVariableOp", [variable, constant(self.read())], dtype=self.dtype)]
        return ready


_EXPECTED_TYPES = re.compile(r"expected: resource, (\w+), (\w+)->")
# Probing makes ops fail, and TensorFlow leaks 0.8 kB for each. So a table's kind is kept.
_KINDS: tensors.Notes[tuple[tf.DType, tf.DType, bool]] = tensors.Notes()


@dataclasses.dataclass
class Table:
    """A lookup table of the sender's."""

    handle: tf.Tensor
    key_dtype: tf.DType
    value_dtype: tf.DType
    is_mutable: bool = False

    @classmethod
    def behind(cls, handle: tf.Tensor) -> "Table | None":
        """Returns the table that a handle names, or None if it is gone or of a kind that cannot be copied."""
        if handle not in _KINDS:
            if (table := cls._probe(handle)) is None:
                return None
            _KINDS[handle] = table.key_dtype, table.value_dtype, table._takes_removals()
        return cls(handle, *_KINDS[handle])

    @classmethod
    def _probe(cls, handle: tf.Tensor) -> "Table | None":
        """Finds the types of a table's keys and values.

        A lookup with the wrong types names the right ones in its error. An export with them would abort the process.
        """
        guess = cls(handle, tf.string, tf.int64)
        error = guess._find_error(tf.constant([], tf.string), [])
        if isinstance(error, tf.errors.NotFoundError):
            return None
        if error is None or "Signature mismatch" not in error.message:
            return guess
        types = _EXPECTED_TYPES.search(error.message)
        return cls(handle, tf.as_dtype(types[1]), tf.as_dtype(types[2])) if types else None

    def _takes_removals(self) -> bool:
        """Whether the table is mutable, which shows when it is asked to remove no keys."""
        try:
            tf.raw_ops.LookupTableRemoveV2(table_handle=self.handle, keys=tf.constant([], self.key_dtype))
        except tf.errors.UnimplementedError:
            return False
        except tf.errors.InvalidArgumentError:  # Its keys are vectors.
            pass
        return True

    def _find_error(self, keys: tf.Tensor, value_shape: list[int]) -> tf.errors.OpError | None:
        """Looks keys up with a default of that shape, and returns the error, if any."""
        filler = tf.raw_ops.OptionalNone() if self.value_dtype == tf.variant else tf.zeros([], self.value_dtype)
        try:
            tf.raw_ops.LookupTableFindV2(
                table_handle=self.handle, keys=keys, default_value=tf.fill(value_shape, filler)
            )
        except tf.errors.OpError as error:
            return error
        return None

    def to_nodes(self) -> Node:
        """Returns nodes that build a table with these entries, which is freed with its dataset."""
        try:
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=self.handle, Tkeys=self.key_dtype, Tvalues=self.value_dtype
            )
        except tf.errors.OpError as error:
            raise SerializationError(f"A table of the pipeline cannot be read: {error.message}") from error
        types = {"key_dtype": self.key_dtype, "value_dtype": self.value_dtype}
        fill = "LookupTableImportV2"
        if keys.shape.rank == 2:
            table, keys, values = self._dense(keys, values)
            fill = "LookupTableInsertV2"
        elif values.shape.rank > 1:
            table = make("AnonymousMutableHashTableOfTensors", **types, value_shape=values.shape[1:])
        else:
            table = make("AnonymousMutableHashTable" if self.is_mutable else "AnonymousHashTable", **types)
        # The order of an export varies, and the bytes must not.
        order = np.argsort(_digests(keys), kind="stable")
        entries = [constant(tf.gather(tensor, order)) for tensor in (keys, values)]
        ready = make("Identity", [table], T=tf.resource)
        ready.controls = [make(fill, [table, *entries], Tin=self.key_dtype, Tout=self.value_dtype)]
        return ready

    def _dense(self, keys: tf.Tensor, values: tf.Tensor) -> tuple[Node, tf.Tensor, tf.Tensor]:
        """Returns an empty copy of a `DenseHashTable`, with the keys and the values to insert.

        Such a table exports all its buckets as matrices, the empty and the deleted ones included. So the shapes and the
        two reserved keys have to be found by trial.
        """
        shapes: Any = [[], keys.shape[1:]], [[], values.shape[1:]]
        key_shape, value_shape = next(
            (key_shape, value_shape)
            for key_shape, value_shape in itertools.product(*shapes)
            if not self._find_error(tf.zeros([0, *key_shape], self.key_dtype), value_shape)
        )
        digests = _digests(keys)

        def as_keys(rows: tf.Tensor) -> tf.Tensor:
            return tf.reshape(rows, [len(rows), *key_shape])

        def reserved_among(buckets: np.ndarray) -> list[int]:
            """Returns the buckets with the empty or the deleted key, by bisection: a lookup of those fails."""
            if not self._find_error(as_keys(tf.gather(keys, buckets)), value_shape):
                return []
            half = len(buckets) // 2
            return reserved_among(buckets[:half]) + reserved_among(buckets[half:]) if half else buckets.tolist()

        reserved = reserved_among(np.unique(digests, return_index=True)[1])
        reserved_keys = tf.gather(keys, np.array(reserved, np.int64))
        is_reserved = np.zeros(len(keys), bool)
        for key in reserved_keys:
            is_reserved |= tf.reduce_all(keys == key, axis=1).numpy()
        # A deleted key that no bucket holds cannot be found; any key that is not in use serves.
        spare = (
            b"\xff deleted %d" % n if self.key_dtype == tf.string else self.key_dtype.min + n for n in range(2**31)
        )
        rows = (tf.fill([1, keys.shape[1]], tf.constant(part, self.key_dtype)) for part in spare)
        unused = (row for row in rows if _digests(row)[0] not in digests)
        empty, deleted = as_keys(tf.concat([reserved_keys, *itertools.islice(unused, 2)], 0)[:2])
        used = np.flatnonzero(~is_reserved)
        table = make(
            "AnonymousMutableDenseHashTable",
            [constant(empty), constant(deleted)],
            key_dtype=self.key_dtype,
            value_dtype=self.value_dtype,
            value_shape=tf.TensorShape(value_shape),
            initial_num_buckets=len(keys),
        )
        return table, as_keys(tf.gather(keys, used)), tf.reshape(tf.gather(values, used), [len(used), *value_shape])


def _digests(keys: tf.Tensor) -> np.ndarray:
    """Returns a number for each key. Sorting those takes no work in Python for each string."""
    return tf.fingerprint(keys).numpy().view("<u8").ravel() if len(keys) else np.zeros(0, np.uint64)


@dataclasses.dataclass
class SentencePiece:
    """A SentencePiece model of `tensorflow_text`."""

    handle: tf.Tensor
    is_mutable = False

    def to_nodes(self) -> Node:
        """Returns a node that loads the same model.

        No op reads the model back, but TensorFlow writes it into the graph of a stage that captures the handle.
        """
        library = Library()
        holder = build.holding(build.numbers(0, 0), [build.NUMBER], [self.handle], library)
        graph = whole_graph.message_of(evaluation.variant_of(holder, library))
        for definition in graph.node if graph else ():
            if definition.op == ops.SENTENCEPIECE:
                model = make(ops.SENTENCEPIECE, model=definition.attr["model"])
                handles.make_anonymous(model)
                return model
        raise SerializationError(
            'A SentencePiece model of the pipeline cannot be read. Keep its tokenizer alive, or pass record="all".'
        )


# By node. None is a resource that cannot be copied, such as an iterator.
Resources = dict[Node, Variable | Table | SentencePiece | None]


def find(pipeline: Pipeline) -> Resources:
    """Returns the resources that stages use, and makes those that use the same one share its node."""
    found: Resources = {}
    by_name: dict[tuple[str, str, str], Node] = {}
    for stage in pipeline.nodes():
        for position, source in enumerate(stage.inputs):
            if source.op != "Const" or source.dtype != ops.RESOURCE or source is handles.own_state_input(stage):
                continue
            handle = source.tensor()
            described = protos.ResourceHandleProto.FromString(tensors.message_in(handle))
            node = by_name.setdefault((described.device, described.container, described.name), source)
            stage.inputs[position] = node
            if node in found:
                continue
            if "Var" in described.maybe_type_name and described.dtypes_and_shapes:
                [held] = described.dtypes_and_shapes
                found[node] = Variable(handle, tf.as_dtype(held.dtype), tf.TensorShape(held.shape))
            elif "SentencepieceResource" in described.maybe_type_name:
                found[node] = SentencePiece(handle)
            else:
                found[node] = Table.behind(handle) if "Lookup" in described.maybe_type_name else None
    return found


def copy_in(pipeline: Pipeline, resources: Resources) -> None:
    """Replaces each handle with nodes that build one copy, and gives each shuffle and cache a state of its own."""
    nodes = pipeline.nodes()
    handles.renew_own_state(nodes)
    built = {node: resource.to_nodes() for node in nodes if (resource := resources.get(node))}
    copies = [node for node in built if node.origin is Origin.GRAPH_COPY]
    if copies and pipeline.op_names() & ops.MUTATIONS:
        _refuse_look_alikes(copies, {node: built[node] for node in built if resources[node].is_mutable})  # type: ignore[union-attr]
    for node, replacement in built.items():
        node.become(replacement)


def _refuse_look_alikes(copies: list[Node], mutable: dict[Node, Node]) -> None:
    """Raises `SerializationError` if a mutable resource that TensorFlow copied equals another.

    TensorFlow copies a resource for each use, so equal copies may have been one resource or several.
    """
    contents = {
        node: [tensors.to_proto(source.tensor()) for source in ready.controls[0].inputs[1:]]
        for node, ready in mutable.items()
    }
    if any(copy in contents and list(contents.values()).count(contents[copy]) > 1 for copy in copies):
        raise SerializationError(
            "The pipeline changes a table or a variable, and hides whether two of its stages share it: they are "
            "behind from_variant, a custom dataset class, a nested dataset or a tf.compat.v1 graph. "
            'Pass the dataset that they were applied to, or store the elements with record="all".'
        )
