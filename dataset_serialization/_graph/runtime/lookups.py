"""The stages that turn row numbers into elements, where the rows are mapped or are a sender's batches."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Sequence

import tensorflow as tf

from dataset_serialization._graph.ir import ops, row_functions, row_sources, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, constant, copy_function, make, topological_order
from dataset_serialization._graph.ir.row_sources import NUMBER, RowSource, unbatched
from dataset_serialization._graph.runtime import mapped_arrays
from dataset_serialization._graph.runtime.mapped_arrays import Access
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.strings import Strings
from dataset_serialization._tensorflow import protos, variants

_BLOCK_BYTES = 2**19  # It stays in the processor's cache, and a checkpoint holds one.
_LARGEST_BLOCK_BYTES = 2**25
_MOST_BLOCK_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class Lookup:
    """Rows in the order in which the stage `numbers` yields their numbers."""

    source: RowSource
    numbers: Node

    @property
    def hides_batch_size(self) -> bool:
        """A short batch is rebuilt by ending a `batch` stage there, so its place in the order has to be known."""
        batches = self.source.batches
        return bool(batches and batches.short) and not row_sources.is_every_number(self.numbers, self.source.count)

    def stage(self, library: Library, one_by_one: bool = False) -> Node:
        source = self.source
        if source.batches and not self.hides_batch_size:
            return self._counted(self._batched_again(library))
        if not one_by_one and _crosses_epochs(self.numbers):
            return _as_scan(self._read(self.numbers, library, source.flat_specs), library)
        rows = 1 if one_by_one or not source.is_stacked else _block_rows(source)
        if rows == 1:
            return self._read(self.numbers, library, source.flat_specs)
        blocks = _batch(self.numbers, rows, [NUMBER])
        read = self._read(blocks, library, variants.batched(source.flat_specs), in_blocks=True)
        return self._counted(unbatched(read, source.flat_specs, library))

    def _counted(self, stage: Node) -> Node:
        """`unbatch` loses the cardinality."""
        stand_ins = [node for node in _chain(self.numbers) if not node.is_stage]
        if stand_ins and not stand_ins[-1].attr("sets_cardinality").b:  # Then a later stage sets it.
            return stage
        inputs = [stage, make("DatasetCardinality", [self.numbers])]
        return make(stage_table.ASSERT_CARDINALITY.op, inputs, **variants.structure(self.source.flat_specs))

    def _read(
        self, numbers: Node, library: Library, flat: list[tf.TensorSpec], in_blocks: bool = False, split: bool = False
    ) -> Node:
        constants = self.source.constants
        accesses = tuple(map(Access.to, constants))
        traced = _function(self.source.leaves, json.dumps(self.source.layout), accesses, in_blocks, split)
        library.update(traced)
        captured = [
            captured
            for node, access in zip(constants, accesses, strict=True)
            for captured in (mapped_arrays.captures_of(node) if access.is_mapped else [node])
        ]
        types = [tf.as_dtype(node.dtype) for node in captured]
        return row_sources.map_stage(numbers, next(iter(traced)), captured, types, flat)

    def _batched_again(self, library: Library) -> Node:
        """`compute_batch_size` finds a size only where a `batch` really makes the elements."""
        assert self.source.batches is not None
        size, short = self.source.batches.size, self.source.batches.short
        cuts = sorted({0, *(row + 1 for row in short), self.source.count})
        runs = list(itertools.starmap(row_sources.numbers, itertools.pairwise(cuts))) if short else [self.numbers]
        inner = list(map(_one_of_batch, self.source.leaves))
        stages = []
        for numbers in runs:
            read = self._read(numbers, library, variants.batched(inner), split=True)
            stages.append(_batch(unbatched(read, inner, library), size, inner))
        return _concatenated(stages, variants.batched(inner))


def _chain(numbers: Node) -> list[Node]:
    """Returns the stages from the source of the numbers to `numbers`."""
    chain = [numbers]
    while chain[-1].op not in stage_table.RANGE and chain[-1].inputs:
        chain.append(chain[-1].inputs[0])
    return chain[::-1]


def _crosses_epochs(numbers: Node) -> bool:
    """Whether reading ahead could start an epoch of a seeded reshuffle, and so change the order of the next pass."""
    has_epochs = False
    for node in topological_order([numbers]):
        has_epochs |= node.attr("reshuffle_each_iteration").b and (node.scalar("seed"), node.scalar("seed2")) != (0, 0)
        if has_epochs and node.op in stage_table.REPEATING:
            return True
    return False


def _as_scan(stage: Node, library: Library) -> Node:
    """Takes a map. tf.data may run that in parallel, and so ahead of its consumer, but never a scan."""
    function = copy_function(library[stage.attr("f").func.name])
    signature, state = function.signature, NUMBER.dtype
    signature.name += "_in_turn"
    for arguments, name in ((signature.input_arg, "state"), (signature.output_arg, "next_state")):
        arguments.insert(0, protos.OpDef.ArgDef(name=name, type=state.as_datatype_enum))
    function.ret["next_state"] = "state"
    function.arg_attr.clear()
    function.attr.pop("_input_shapes", None)
    library[signature.name] = function
    kept = {name: stage.attr(name) for name in ("Targuments", "output_types", "output_shapes", "preserve_cardinality")}
    scan = make(stage_table.SCAN.op, [stage.inputs[0], constant(0, state), *stage.inputs[1:]], Tstate=[state], **kept)
    scan.definition.attr["f"].func.name = signature.name
    return scan


def _block_rows(source: RowSource) -> int:
    usual = largest = 0.0
    for node in source.constants:
        value = node.constant_value()
        count = math.prod(value.shape[1:])
        if mapped_arrays.is_mapped(node) and isinstance(array := value.array, Strings):
            usual += len(array.data) / max(len(array), 1) + count * 24
            largest += count * (array.longest or 0)
        else:
            usual += count * (24 if node.dtype == ops.STRING else value.dtype.size)
    return max(1, int(min(_MOST_BLOCK_ROWS, _BLOCK_BYTES / max(usual, 1), _LARGEST_BLOCK_BYTES / max(largest, 1))))


def _one_of_batch(leaf: Leaf) -> tf.TensorSpec:
    if leaf.kind != leaf_kinds.DENSE:
        return tf.TensorSpec(None, tf.variant)
    return tf.TensorSpec(leaf.shape and leaf.shape[1:], leaf.dtype)


def _batch(stage: Node, size: int, flat: Sequence[tf.TensorSpec]) -> Node:
    inputs = [stage, constant(size, tf.int64), constant(False)]
    return make(stage_table.BATCH.op, inputs, **variants.structure(variants.batched(flat)))


def _concatenated(stages: Sequence[Node], flat: Sequence[tf.TensorSpec]) -> Node:
    """Balanced, as TensorFlow recurses through the stages."""
    if len(stages) == 1:
        return stages[0]
    halves = stages[: len(stages) // 2], stages[len(stages) // 2 :]
    return make(stage_table.CONCATENATE.op, [_concatenated(half, flat) for half in halves], **variants.structure(flat))


@functools.lru_cache(maxsize=64)
def _function(
    leaves: tuple[Leaf, ...], layout: str, accesses: tuple[Access, ...], in_blocks: bool, split: bool
) -> Library:
    def read_rows(rows: tf.Tensor, *captured: tf.Tensor) -> list[tf.Tensor]:
        arguments = iter(captured)
        reader = row_functions.RowReader([access.values(arguments) for access in accesses], mapped_arrays.require)
        return reader.element(leaves, json.loads(layout), rows, split)

    signature = [spec for access in accesses for spec in access.signature]
    library = row_functions.trace(read_rows, [tf.TensorSpec([None] * in_blocks, tf.int64), *signature])
    mapped_arrays.hide_reads(library)
    return library
