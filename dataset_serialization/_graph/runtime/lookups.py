"""Builds the stages that turn row numbers into elements, where the rows are mapped or are a sender's batches."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Sequence

import tensorflow as tf

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.analysis.sizes import Sizes
from dataset_serialization._graph.ir import build, integers, ops, row_functions, row_sources, stage_table
from dataset_serialization._graph.ir.build import NUMBER
from dataset_serialization._graph.ir.pipeline import (
    OUTPUT,
    Library,
    Node,
    constant,
    copy_function,
    make,
    topological_order,
)
from dataset_serialization._graph.ir.row_sources import RowSource, unbatched
from dataset_serialization._graph.runtime import mapped_arrays
from dataset_serialization._graph.runtime.mapped_arrays import Access
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.strings import Strings
from dataset_serialization._tensorflow import protos, stages, variants

_BLOCK_BYTES = 2**19  # It stays in the processor's cache, and a checkpoint holds one.
_LARGEST_BLOCK_BYTES = 2**25
_MOST_BLOCK_ROWS = 1024
_NUMBERS_AT_ONCE = 2**13
_NUMBERS = tf.TensorSpec([None], tf.int64)


@dataclasses.dataclass(frozen=True)
class Lookup:
    """Rows in the order in which the stage `numbers` yields their numbers."""

    source: RowSource
    numbers: Node

    @property
    def hides_batch_size(self) -> bool:
        """Whether recorded batches in this order cannot show their size. A short one needs a known place for that."""
        batches = self.source.batches
        return bool(batches and batches.short) and not row_sources.is_every_number(self.numbers, self.source.count)

    def stage(self, library: Library, one_by_one: bool = False) -> Node:
        """Returns a stage that gives the rows. With `one_by_one`, it can be read by index."""
        source = self.source
        if source.batches and not self.hides_batch_size:
            return self._counted(self._batched_again(library))
        if not one_by_one and _crosses_epochs(self.numbers):
            return _as_scan(self._read(self.numbers, library, source.flat_specs), library)
        rows = 1 if one_by_one or not source.is_stacked else _block_rows(source)
        if rows == 1:
            return self._read(self.numbers, library, source.flat_specs)
        blocks = _batched_numbers(self.numbers, rows, False, library)
        read = self._read(blocks, library, variants.batched(source.flat_specs), in_blocks=True)
        return self._counted(unbatched(read, source.flat_specs, library))

    def batches(self, batch: Node, library: Library) -> Node | None:
        """Returns a stage that gives what a `batch` stage makes of these rows, with one gather for each; or None."""
        source, size, drops = self.source, build.batch_size(batch), build.drops_remainder(batch)
        if size is None or drops is None or source.batches or not source.is_stacked:
            return None
        if size * _bytes_of_row(source)[1] > _LARGEST_BLOCK_BYTES:
            return None
        flat = [tf.TensorSpec([size if drops else None, *spec.shape], spec.dtype) for spec in source.flat_specs]
        read = self._read(_batched_numbers(self.numbers, size, drops, library), library, flat, in_blocks=True)
        return _as_scan(read, library) if _crosses_epochs(self.numbers) else read

    def _counted(self, stage: Node) -> Node:
        """Gives the stage the cardinality of the numbers, which `unbatch` loses."""
        pseudo = [node for node in _chain(self.numbers) if not node.is_stage]
        if pseudo and not pseudo[-1].attr("sets_cardinality").b:  # Then a later stage sets it.
            return stage
        inputs = [stage, make("DatasetCardinality", [self.numbers])]
        return make(stage_table.ASSERT_CARDINALITY.op, inputs, **variants.structure(self.source.flat_specs))

    def _read(
        self, numbers: Node, library: Library, flat: list[tf.TensorSpec], in_blocks: bool = False, split: bool = False
    ) -> Node:
        """Returns a `map` from row numbers, or from vectors of them, to their rows."""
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
        """Returns recorded batches from a real `batch` stage, as `compute_batch_size` finds a size only there."""
        assert self.source.batches is not None
        size, short = self.source.batches.size, self.source.batches.short
        cuts = sorted({0, *(row + 1 for row in short), self.source.count})
        runs = list(itertools.starmap(build.numbers, itertools.pairwise(cuts))) if short else [self.numbers]
        inner = list(map(_one_of_batch, self.source.leaves))
        parts = []
        for numbers in runs:
            read = self._read(numbers, library, variants.batched(inner), split=True)
            parts.append(build.batched(unbatched(read, inner, library), size))
        return _concatenated(parts, variants.batched(inner))


def _batched_numbers(numbers: Node, size: int, drop_remainder: bool, library: Library) -> Node:
    """Returns the numbers in batches. Where it can, it never handles them one at a time, which is most of a pass."""
    plain = build.batched(numbers, size, drop_remainder)
    vectors = _in_vectors(numbers, library)
    if vectors is None:
        return plain
    inputs = [vectors, constant([size], tf.int64), constant(drop_remainder)]
    batches = build.stage(stage_table.REBATCH.op, inputs, [_NUMBERS])
    return build.after(batches, stage_table.ASSERT_CARDINALITY.op, make("DatasetCardinality", [plain]))


def _in_vectors(numbers: Node, library: Library) -> Node | None:
    """Returns a stage that gives the numbers in long vectors, or None if only tf.data's own stages can give them."""
    if numbers.op in stage_table.RANGE and numbers.scalar("step") == 1 and Sizes().certain(numbers):
        start, stop = numbers.inputs[:2]
        firsts = build.stage(stage_table.RANGE.op, [start, stop, _NUMBERS_AT_ONCE], [NUMBER])
        [first] = build.arguments_for(firsts)
        bounds = first, integers.minimum(integers.add(first, _NUMBERS_AT_ONCE), integers.of(stop)), 1
        vector = make("Range", list(map(integers.node_of, bounds)), Tidx=tf.int64)
        return build.mapped(firsts, [first], vector, _NUMBERS, library)
    if numbers.op in stage_table.REPEAT or numbers.op in stage_table.OPTIONS:
        vectors = _in_vectors(numbers.inputs[0], library)
        return vectors and build.over(numbers, vectors)
    if numbers.op not in stage_table.SHUFFLE or not (
        randomness.is_unseeded(numbers) and randomness.draws_anew(numbers)
    ):
        return None
    source, buffer_size = numbers.inputs[0], numbers.scalar("buffer_size") or 0
    size = Sizes().certain(source)
    if not size or not (buffer_size >= size or buffer_size == build.UNKNOWN):
        return None
    if any(map(randomness.has_epochs, topological_order([source]))):
        return None
    return _permuted(_batched_numbers(source, size, False, library), library)


def _permuted(vector: Node, library: Library) -> Node:
    """Returns a stage with one vector in a new order on each pass. A full shuffle with no seed may give any."""
    seeds: list[integers.Int] = [0, 0, make(stages.NEW_SEED_GENERATOR)]
    draws = build.stage(stage_table.RANDOM.op, seeds, [NUMBER], rerandomize_each_iteration=True)
    source = build.zipped(vector, build.batched(draws, 2))
    values, seed = build.arguments_for(source)
    key = make("StatelessRandomGetKeyCounter", [seed], Tseed=tf.int64)
    inputs = [values, key, Node(OUTPUT, [key], index=1), constant(ops.PHILOX, tf.int32)]
    return build.mapped(source, [values, seed], make("StatelessShuffle", inputs, T=tf.int64), _NUMBERS, library)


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
    """Returns a `map` as a `scan`. tf.data may run a `map` in parallel, and so ahead of its consumer."""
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
    """Returns how many rows to read with one gather."""
    usual, largest = _bytes_of_row(source)
    return max(1, int(min(_MOST_BLOCK_ROWS, _BLOCK_BYTES / max(usual, 1), _LARGEST_BLOCK_BYTES / max(largest, 1))))


def _bytes_of_row(source: RowSource) -> tuple[float, float]:
    """Returns the size of an average row, and the most that the strings of any row can take."""
    usual = largest = 0.0
    for node in source.constants:
        value = node.constant_value()
        count = math.prod(value.shape[1:])
        if mapped_arrays.is_mapped(node) and isinstance(array := value.array, Strings):
            usual += len(array.data) / max(len(array), 1) + count * 24
            largest += count * (array.longest or 0)
        else:
            usual += count * (24 if node.dtype == ops.STRING else value.dtype.size)
    return usual, largest


def _one_of_batch(leaf: Leaf) -> tf.TensorSpec:
    if leaf.kind != leaf_kinds.DENSE:
        return tf.TensorSpec(None, tf.variant)
    return tf.TensorSpec(leaf.shape and leaf.shape[1:], leaf.dtype)


def _concatenated(parts: Sequence[Node], flat: Sequence[tf.TensorSpec]) -> Node:
    """Returns the stages one after another, as a balanced tree, since TensorFlow recurses through them."""
    if len(parts) == 1:
        return parts[0]
    halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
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
