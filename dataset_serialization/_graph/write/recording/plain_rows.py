"""Finds the rows that a pipeline holds with no need to run it."""

from dataset_serialization._graph.analysis import effects
from dataset_serialization._graph.ir import arrays, ops, row_sources
from dataset_serialization._graph.ir.pipeline import Node, Pipeline
from dataset_serialization._graph.ir.row_sources import RowSource
from dataset_serialization._graph.write.recording import columns
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.table import Column, Stacked, Table
from dataset_serialization._rows.writing import TableWriter

# The ops of the function in which release 1's `add_partitioned` parsed elements whose shapes differ.
_PARSING = frozenset({"ParseTensor", "Unpack", "EnsureShape", "Identity"})


def store_as_columns(pipeline: Pipeline) -> None:
    """Turns the ragged and sparse values of each `from_tensor_slices`, which are variants, into offsets and values."""
    last = row_sources.without_options(pipeline.root)
    for stage in pipeline.nodes():
        if stage.op == "TensorSliceDataset" and any(n.op == "Const" and n.dtype == ops.VARIANT for n in stage.inputs):
            spec = pipeline.element_spec if stage is last else stage.spec
            leaves = () if spec is None else arrays.leaves_of(spec)
            if (table := table_of_slices(stage, leaves)) is not None:
                replacement = RowSource.of_table(leaves, table).to_stage(pipeline.library)
                replacement.spec, replacement.built = stage.spec, stage.built
                stage.become(replacement)


def table_of_slices(stage: Node, leaves: tuple[leaf_kinds.Leaf, ...]) -> Table | None:
    if stage.controls or len(leaves) != len(stage.inputs) or any(n.op != "Const" or n.controls for n in stage.inputs):
        return None
    if not leaves or any(leaf.kind in (leaf_kinds.DATASET, leaf_kinds.ENCODED) for leaf in leaves):
        return None
    values = [node.tensor() if node.value is None else node.value for node in stage.inputs]
    count = values[0].shape[0]
    if not count:
        return TableWriter(leaves).finish()
    found: list[Column] = []
    for leaf, value in zip(leaves, values, strict=True):
        found += [Stacked(arrays.to_array(value))] if leaf.kind == leaf_kinds.DENSE else columns.of_slices(leaf, value)
    return Table(count, found)


def only_decodes_rows(pipeline: Pipeline) -> bool:
    """Whether this is how version 1 held recorded or partitioned elements whose shapes differ."""
    nodes = pipeline.nodes()
    stages = [node.op for node in nodes if node.is_stage and node.op != "OptionsDataset"]
    if stages == ["RangeDataset", "MapDataset"]:
        return bool(pipeline.recorded) and effects.only_computes(nodes, pipeline.library)
    inside = {definition.op for definition in pipeline.library.inside(nodes)}
    return stages == ["TensorSliceDataset", "MapDataset"] and "ParseTensor" in inside and inside <= _PARSING
