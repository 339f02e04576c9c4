"""Runs one stage, and returns nodes that yield what it gave."""

import contextlib
import contextvars
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._errors import SerializationError, SizeLimitError, warn
from dataset_serialization._graph.ir import arrays, layouts, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, make, topological_order
from dataset_serialization._graph.ir.row_sources import Batches, RowSource
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.recording import fetching
from dataset_serialization._options import WriterOptions
from dataset_serialization._progress import progress
from dataset_serialization._rows import checking
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.spooling import OpenFile, Spooler
from dataset_serialization._rows.table import Table
from dataset_serialization._rows.writing import TableWriter
from dataset_serialization._tensorflow import callbacks, datasets, runtime, specs, variants

_BOUND_IT = "Bound it with take(), or put repeat() after it."
_BATCHED_KINDS = (leaf_kinds.DENSE, leaf_kinds.RAGGED, leaf_kinds.SPARSE)
_MOST_SHORT_BATCHES = 1000  # Each costs the reader four stages.
_open_file: contextvars.ContextVar[OpenFile | None] = contextvars.ContextVar(
    "open_file", default=tempfile.TemporaryFile
)


@contextlib.contextmanager
def spooling_to(open_file: OpenFile | None) -> Iterator[None]:
    """Sets where this thread's large recordings go, in place of the temporary folder. None keeps them in memory."""
    token = _open_file.set(open_file)
    try:
        yield
    finally:
        _open_file.reset(token)


def spec_of(stage: Node) -> Any:
    """Returns the spec of a stage's elements, or None if the graph says only that they hold a variant."""
    if stage.spec is not None:
        return stage.spec
    flat = layouts.flat_specs(stage)
    return tuple(flat) if flat and all(spec.dtype != tf.variant for spec in flat) else None


class Meter:
    """Counts the elements and bytes of all the recordings for one blob, and holds them to the writer's limits."""

    def __init__(self, options: WriterOptions) -> None:
        self._options = options
        self._name = ""
        self._elements = self._bytes = 0

    def __call__(self, elements: int, size: int) -> None:
        self._elements += elements
        self._bytes += size
        _check_limit(self._name, self._elements, "elements", "max_recorded_elements", self._options)
        _check_limit(self._name, self._bytes, "bytes", "max_serialized_size_bytes", self._options)

    def collect(self, name: str, total: int | None, leaves: Sequence[Leaf], tables: Iterable[Table]) -> Table:
        """Joins the tables of one recording, which has `total` elements if that is known, and shows the progress."""
        self._name = name
        with progress(f"Recording {name}", total) as advance, contextlib.closing(Spooler(_open_file.get())) as spooler:
            writer = TableWriter(leaves, spooler)
            for table in tables:
                self(table.count, table.nbytes)
                writer.append(table)
                advance(table.count)
            return writer.finish()


def _check_limit(name: str, amount: float, unit: str, option: str, options: WriterOptions) -> None:
    limit = getattr(options, option)
    if limit is not None and amount > limit:
        raise SizeLimitError(
            f"Recording the stage {name} takes at least {amount} {unit}, and the limit is {option}={limit}. "
            f"If the stage never ends: {_BOUND_IT} Otherwise raise the limit, or pass None."
        )


class Job:
    """The recording of one stage. Making it checks what can be known before anything runs."""

    def __init__(self, pipeline: Pipeline, stage: Node, name: str, bound: float, options: WriterOptions) -> None:
        self.stage, self.name = stage, name
        self._library, self._counts, self._bound = pipeline.library, pipeline.recorded_counts, bound
        self._spec = spec_of(stage)
        if self._spec is None:
            raise SerializationError(f'The elements of the stage {name} have no known spec. Pass record="all".')
        self._variant = evaluation.variant_of(stage, pipeline.library)
        size = self.cardinality = variants.cardinality(self._variant)
        if size == tf.data.INFINITE_CARDINALITY and bound == math.inf:
            raise SerializationError(f"The stage {name} has to be recorded, but it never ends. {_BOUND_IT}")
        known = size != tf.data.UNKNOWN_CARDINALITY
        self._total = int(min(bound, size if size >= 0 else math.inf)) if known else None
        _check_limit(name, self._total or 0, "elements", "max_recorded_elements", options)
        self._leaves = arrays.leaves_of(self._spec)
        _check_limit(
            name, (self._total or 0) * _least_bytes(self._leaves), "bytes", "max_serialized_size_bytes", options
        )
        if 0 <= size <= bound:
            self._bound = math.inf  # Only a pass that reaches the end fills a cache.

    def run(self, meter: Meter) -> Node:
        """Makes the pass, and returns a stage that yields its elements. A user's function raises its own error."""
        variant, flat = self._variant, specs.flat_tensor_specs(self._spec)
        covered = topological_order([self.stage])
        tokens = [ops.attr(node, "token").s.decode() for node in self._library.inside(covered) if node.op in ops.PYTHON]
        # An unseeded `Dataset.random` draws other seeds once a stage is added after it.
        may_add_stages = not any(node.op in stage_table.RANDOM for node in covered)
        if self._bound < math.inf:
            count = min(self._bound, 2**63 - 1)
            variant = tf.raw_ops.TakeDataset(input_dataset=variant, count=count, **variants.structure(flat))
            variant = variants.without_lookahead(variant)
        elif may_add_stages:
            variant = variants.for_one_pass(variant, not tokens and _gains_from_tuning(covered, self._library))
        with callbacks.collected_errors(tokens) as errors:
            try:
                tables = fetching.tables(variant, self._leaves, may_add_stages and not tokens, meter)
                table = meter.collect(self.name, self._total, self._leaves, tables)
            except tf.errors.OpError as wrapped:
                own = next((error for error in reversed(errors) if type(error).__name__ in wrapped.message), None)
                if own is None:
                    raise
                raise own from own.__cause__
        self._counts.append(table.count)
        return _in_place_of(
            self._variant, self._leaves, table, self._library, _batches(self._variant, self._leaves, table)
        )


def _least_bytes(leaves: Sequence[Leaf]) -> int:
    """Returns the bytes that each element is sure to take."""
    raw = [leaf for leaf in leaves if leaf.is_fixed and leaf.dtype != leaf_kinds.STRING]
    return sum(math.prod(leaf.shape) * leaf_kinds.numpy_dtype(leaf.dtype).itemsize for leaf in raw)  # type: ignore[arg-type,misc]


def _batches(variant: tf.Tensor, leaves: Sequence[Leaf], table: Table) -> Batches | None:
    """Returns what a copy needs to report the stage's batch size, unless the element spec shows it."""
    if not table.count or not all(leaf.shape != () and leaf.kind in _BATCHED_KINDS for leaf in leaves):
        return None
    if all(leaf.is_fixed for leaf in leaves) or (size := variants.batch_size(variant)) <= 0:
        return None
    first, *others = checking.leading_sizes(leaves, table)
    short = np.flatnonzero(first != size)
    if len(short) > _MOST_SHORT_BATCHES or any((sizes != first).any() for sizes in others):
        warn(
            f"The copy will not report the batch size {size}, as many of the recorded batches are short, or their "
            "leaves differ in length. Pass drop_remainder=True to the batch."
        )
        return None
    return Batches(size, tuple(short.tolist()))


def _in_place_of(
    variant: tf.Tensor, leaves: Sequence[Leaf], table: Table, library: Library, batches: Batches | None = None
) -> Node:
    """Returns a stage that yields the table's rows, with the options of `variant`."""
    source = RowSource.of_table(leaves, table, batches)
    stage = source.to_stage(library)
    options = tf.raw_ops.GetOptions(input_dataset=variant).numpy() if runtime.is_eager(variant) else b""
    if not options:
        return stage
    return make(stage_table.OPTIONS.op, [stage], serialized_options=options, **variants.structure(source.flat_specs))


def record_iteration(dataset: tf.data.Dataset, name: str, options: WriterOptions) -> Pipeline:
    """Records what the dataset's own `__iter__` yields."""
    spec, meter, library = dataset.element_spec, Meter(options), Library()
    leaves = arrays.leaves_of(spec)
    elements = (specs.to_tensor_list(spec, specs.normalize_element(element, spec)) for element in dataset)
    table = meter.collect(name, None, leaves, (fetching.table_of_one(leaves, flat, meter) for flat in elements))
    root = _in_place_of(datasets.variant_of(dataset), leaves, table, library)
    return Pipeline(root, library, spec, recorded=[name], recorded_counts=[table.count])


# A map within both limits takes less time for an element than handing that to another thread does.
_FEW_OPS = 12
_FEW_VALUES = 1024


def _gains_from_tuning(stages: Iterable[Node], library: Library) -> bool:
    """Whether a pass gains from tf.data's tuner, which runs each plain `map` on several cores."""
    return any(stage.op in stage_table.MAP and not _is_light(stage, library) for stage in stages)


def _is_light(stage: Node, library: Library) -> bool:
    """Whether a map has so few ops and values that another thread would only slow it down."""
    taken, given = layouts.flat_specs(stage.inputs[0]), layouts.flat_specs(stage)
    # A string or a variant may hold any amount of work, such as an image to decode.
    if not taken or any(spec.dtype in (tf.string, tf.variant) for spec in taken):
        return False
    if not all(spec.shape.is_fully_defined() and spec.shape.num_elements() <= _FEW_VALUES for spec in taken + given):
        return False
    return len(list(library.inside([stage]))) <= _FEW_OPS
