"""A table as a source of a pipeline.

Columns that are all stacked and dense are a `TensorSliceDataset`. Any other table is `range(n).map(row)`, where the map
captures the arrays and describes them in an attribute.
"""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from dataset_serialization._graph.ir import arrays, build, layouts, ops, row_functions, row_sources, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, copy_function, make
from dataset_serialization._rows import checking
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows import table as tables
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.table import Table
from dataset_serialization._tensorflow import tensors, variants

# TensorFlow ignores attributes whose names start with an underscore.
COLUMNS_ATTR = "_dataset_serialization_columns"
_BATCHES_ATTR = "_dataset_serialization_batches"


class Batches(NamedTuple):
    """Rows that a `batch` stage made: its size, and the numbers of the rows that are shorter."""

    size: int
    short: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class RowSource:
    """A table in a graph.

    Attributes:
        layout: as `table.describe` returns it.
        constants: the nodes of the arrays that it counts.
    """

    leaves: tuple[Leaf, ...]
    layout: list[Any]
    constants: Sequence[Node]
    batches: Batches | None = None

    @classmethod
    def of_table(cls, leaves: Sequence[Leaf], table: Table, batches: Batches | None = None) -> "RowSource":
        """Returns a table's arrays as constants."""
        layout, held = tables.describe(table)
        fields = row_functions.fields_by_array(leaves, layout)
        values = [arrays.deferred(array, tf.as_dtype(fields[index].dtype)) for index, array in enumerate(held)]
        return cls(tuple(leaves), layout, [Node("Const", value=value) for value in values], batches)

    @classmethod
    def read_by(cls, stage: Node) -> "RowSource | None":
        """Returns the table that a stage slices, or in which it looks up the numbers that its input yields."""
        if stage.op in stage_table.FROM_SLICES and stage.inputs and _are_arrays(stage.inputs):
            leaves = tuple(leaf_kinds.tensor(tf.as_dtype(t).name, shape) for t, shape in layouts.flat_layout(stage))
            return cls(leaves, [{"values": index} for index in range(len(leaves))], stage.inputs)
        if stage.op in stage_table.MAP and COLUMNS_ATTR in stage.definition.attr and _are_arrays(stage.inputs[1:]):
            leaves, layout = json.loads(stage.attr(COLUMNS_ATTR).s)
            return cls(leaf_kinds.from_json(leaves), layout, stage.inputs[1:], batches_of(stage))
        return None

    @classmethod
    def of_whole(cls, root: Node) -> "RowSource | None":
        """Returns the table of a pipeline that is nothing but its rows, in their order."""
        stage = without_options(root)
        source = None if stage.controls else cls.read_by(stage)
        is_whole = source and (stage.op not in stage_table.MAP or is_every_number(stage.inputs[0], source.count))
        return source if is_whole else None

    @property
    def offsets(self) -> list[Node]:
        """The constants that hold offsets or shapes."""
        fields = row_functions.fields_by_array(self.leaves, self.layout)
        return [self.constants[index] for index, field in fields.items() if field is tables.SHAPE]

    @property
    def is_stacked(self) -> bool:
        """Whether every column is one dense array with a row for each element."""
        is_dense = all(leaf.kind == leaf_kinds.DENSE for leaf in self.leaves)
        return is_dense and not any("offsets" in node for node in self.layout)

    @property
    def flat_specs(self) -> list[tf.TensorSpec]:
        return list(map(arrays.flat_spec, self.leaves))

    @property
    def count(self) -> int:
        first = self.layout[0]
        node = self.constants[first.get("offsets", first.get("values"))]
        return node.constant_value().shape[0] - ("offsets" in first)

    def layout_among(self, nodes: Sequence[Node]) -> list[Any] | None:
        """Returns the layout with each array's position in `nodes`, if all are there."""
        positions = {node: position for position, node in enumerate(nodes)}
        if not positions.keys() >= set(self.constants):
            return None
        return tables.renumbered(self.layout, lambda index: positions[self.constants[index]])

    def table(self) -> Table:
        """Returns the constants as a table."""
        held = [arrays.to_array(node.constant_value()) for node in self.constants]
        return tables.assemble(self.leaves, self.count, self.layout, held)

    def to_stage(self, library: Library) -> Node:
        """Returns a stage that yields every row."""
        if not self.is_stacked or self.batches:
            return self.look_up(build.numbers(0, self.count), library)
        declared = variants.structure(self.flat_specs)
        types, shapes = declared["output_types"], declared["output_shapes"]
        return make(stage_table.FROM_SLICES.op, self.constants, Toutput_types=types, output_shapes=shapes)

    def look_up(self, rows: Node, library: Library) -> Node:
        """Returns a stage that yields the rows whose numbers the stage `rows` yields."""
        described = json.dumps([leaf_kinds.to_json(self.leaves), self.layout], separators=(",", ":"))
        name = add_functions(library, _row_function(described))
        stage = map_stage(rows, name, self.constants, [tf.as_dtype(n.dtype) for n in self.constants], self.flat_specs)
        stage.definition.attr[COLUMNS_ATTR].s = described.encode()
        if self.batches:
            stage.definition.attr[_BATCHES_ATTR].list.i[:] = [self.batches.size, *self.batches.short]
        return stage


def without_options(stage: Node) -> Node:
    """Returns the stage before any `with_options` at the end."""
    while stage.op in stage_table.OPTIONS and not stage.controls:
        stage = stage.inputs[0]
    return stage


def has_batches(node: Node) -> bool:
    """Whether the node reads recorded rows that a `batch` made."""
    return node.op in stage_table.MAP and _BATCHES_ATTR in node.definition.attr


def batches_of(stage: Node) -> Batches | None:
    """Returns the sizes of the recorded batches that a stage reads, if they are known."""
    size, *short = stage.attr(_BATCHES_ATTR).list.i or [0]
    return Batches(size, tuple(short)) if size else None


def check_described(nodes: Sequence[Node], with_values: bool) -> None:
    """Checks the tables that maps describe. A wrong offset could crash TensorFlow, and a wrong type pass the audit."""
    for stage in nodes:
        if stage.op not in stage_table.MAP or (source := RowSource.read_by(stage)) is None:
            continue
        types = [spec.dtype.as_datatype_enum for spec in source.flat_specs]
        if not all(map(leaf_kinds.is_valid, source.leaves)) or types != list(stage.attr("output_types").list.type):
            raise ValueError("the columns do not fit their stage")
        table, batches = source.table(), source.batches
        if batches and not (batches.size > 0 and all(0 <= row < table.count for row in batches.short)):
            raise ValueError("the batches do not fit their rows")
        if with_values:
            checking.check(source.leaves, table)


def _are_arrays(nodes: Sequence[Node]) -> bool:
    return all(node.op == "Const" and not node.controls and node.dtype in _ARRAY_TYPES for node in nodes)


_ARRAY_TYPES = frozenset({ops.STRING, *(dtype.as_datatype_enum for dtype in tensors.RAW_DTYPES)})


def is_every_number(stage: Node, count: int) -> bool:
    """Whether the stage is `range(count)`."""
    return stage.op in stage_table.RANGE and [stage.scalar(name) for name in ("start", "stop", "step")] == [0, count, 1]


def map_stage(
    source: Node, function: str, captured: Sequence[Node], types: list[tf.DType], flat: Sequence[tf.TensorSpec]
) -> Node:
    """Returns a `map` that runs its function in the consumer's thread."""
    stage = make(
        stage_table.MAP.op,
        [source, *captured],
        Targuments=types,
        preserve_cardinality=True,
        use_inter_op_parallelism=False,
        **variants.structure(flat),
    )
    stage.definition.attr["f"].func.name = function
    return stage


def add_functions(library: Library, traced: Library) -> str:
    """Adds the functions that `row_functions.trace` returned to a library, and returns the name of the first."""
    library.update({name: copy_function(function) for name, function in traced.items()})
    return next(iter(traced))


@functools.lru_cache(maxsize=64)
def _row_function(described: str) -> Library:
    leaves, layout = json.loads(described)
    leaves = leaf_kinds.from_json(leaves)
    fields = row_functions.fields_by_array(leaves, layout)

    def recorded_row(row: tf.Tensor, *held: tf.Tensor) -> list[tf.Tensor]:
        return row_functions.RowReader(list(map(row_functions.TensorValues, held))).element(leaves, layout, row)

    signature = [tf.TensorSpec(None, fields[index].dtype) for index in range(len(fields))]
    return row_functions.trace(recorded_row, [build.NUMBER, *signature])


def unbatched(batches: Node, rows: Sequence[tf.TensorSpec], library: Library) -> Node:
    """Returns a stage that yields the rows of each batch."""
    if variants.are_never_empty(rows):
        return make(stage_table.UNBATCH.op, [batches], **variants.structure(rows))
    stage = make(stage_table.FLAT_MAP.op, [batches], Targuments=[], **variants.structure(rows))
    stage.definition.attr["f"].func.name = row_sources.add_functions(library, _slicing(tuple(rows)))
    return stage


@functools.lru_cache(maxsize=64)
def _slicing(rows: tuple[tf.TensorSpec, ...]) -> Library:
    def rows_of_batch(*batch: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.TensorSliceDataset(components=batch, output_shapes=[spec.shape for spec in rows])

    return row_functions.trace(rows_of_batch, variants.batched(rows))
