"""Upgrades a pipeline from version 1 of the blob, whether that was a file or a client of a store.

Version 1 had no columns for elements whose shapes differ. It kept them as serialized tensors, behind a `map`:

    before:  from_tensor_slices(serialized elements).map(parse them)
    after:   the same elements, as rows
"""

from dataset_serialization._container.manifest import Manifest
from dataset_serialization._graph.analysis import effects
from dataset_serialization._graph.ir import stage_table
from dataset_serialization._graph.ir.pipeline import Pipeline
from dataset_serialization._graph.write.recording import planning
from dataset_serialization._options import WriterOptions

# The ops of the function in which release 1's `add_partitioned` parsed such elements.
_PARSING = frozenset({"ParseTensor", "Unpack", "EnsureShape", "Identity"})


def upgrade(pipeline: Pipeline, described: Manifest) -> None:
    """Changes a blob's loaded pipeline into what today's writer takes. It runs none of the user's stages."""
    pipeline.outside_files = described.outside_files
    pipeline.reads_outside_files = described.reads_outside_files
    if _only_decodes_rows(pipeline):
        planning.record_all(pipeline, WriterOptions(None, max_recorded_elements=None))
        pipeline.recorded = list(described.recorded)


def _only_decodes_rows(pipeline: Pipeline) -> bool:
    """Returns whether the pipeline is version 1's form of recorded or partitioned elements whose shapes differ."""
    nodes = pipeline.nodes()
    stages = [node.op for node in nodes if node.is_stage and node.op not in stage_table.OPTIONS]
    if stages == [stage_table.RANGE.op, stage_table.MAP.op]:
        return bool(pipeline.recorded) and effects.only_computes(nodes, pipeline.library)
    inside = {definition.op for definition in pipeline.library.inside(nodes)}
    is_mapped_slices = stages == [stage_table.FROM_SLICES.op, stage_table.MAP.op]
    return is_mapped_slices and "ParseTensor" in inside and inside <= _PARSING
