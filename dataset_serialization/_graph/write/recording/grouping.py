"""Splits a stage that gives any number of elements for each of its input's into two, so that a shuffle fits between.

    before: flat_map(f)
    after:  map(f) -> flat_map(identity)

The map gives one dataset, a group, for each element. The group of a `filter` holds the element or nothing.
"""

import tensorflow as tf

from dataset_serialization._graph.ir import graph_defs, layouts, ops, row_sources, stage_table
from dataset_serialization._graph.ir.pipeline import ARGUMENT, Library, Node, make, set_attr
from dataset_serialization._graph.write.recording import recorder
from dataset_serialization._tensorflow import protos, variants

_FILTER = "FilterDataset"
OPS = frozenset(
    {_FILTER, "FlatMapDataset", "InterleaveDataset", "LegacyParallelInterleaveDatasetV2"}
    | {f"ParallelInterleaveDatasetV{version}" for version in (2, 3, 4)}
)
_GROUP = tf.TensorSpec([], tf.variant)


def groups_of(stage: Node, source: Node, library: Library) -> Node:
    """Returns a map over `source` that yields what `stage` makes of each element, as a dataset."""
    captured = [stage.inputs[position] for position in ops.input_positions(stage.definition, "other_arguments")]
    types = list(map(tf.as_dtype, stage.attr("Targuments").list.type))
    function = _keeping_or_not(stage, library) if stage.op == _FILTER else stage.attr("f").func.name
    groups = row_sources.map_stage(source, function, captured, types, [_GROUP])
    groups.spec = tf.data.DatasetSpec(recorder.spec_of(stage))
    groups.label = stage_table.name_of(stage.op)
    return groups


def _keeping_or_not(stage: Node, library: Library) -> str:
    """Adds a function that returns a dataset of its element, or an empty one if the filter drops that."""
    predicate, flat = library[stage.attr("predicate").func.name].signature, layouts.flat_specs(stage)
    arguments = [(Node(ARGUMENT), argument.type) for argument in predicate.input_arg]
    values, declared = [node for node, _ in arguments], variants.structure(flat)
    is_kept = make(
        "StatefulPartitionedCall", values, Tin=[tf.as_dtype(dtype) for _, dtype in arguments], Tout=[tf.bool]
    )
    is_kept.definition.attr["f"].func.name = predicate.name
    count = make("Cast", [is_kept], SrcT=tf.bool, DstT=tf.int64)
    element = make(
        "TensorDataset",
        values[: len(flat)],
        Toutput_types=declared["output_types"],
        output_shapes=declared["output_shapes"],
    )
    function = protos.FunctionDef()
    graph_defs.fill_function(function, "", make("TakeDataset", [element, count], **declared), arguments, library)
    return library.add("kept_by_filter", function)


def flattened(groups: Node, stage: Node, library: Library) -> Node:
    """Returns a stage that goes through the groups as `stage` went through those that it made."""
    if stage.op == _FILTER:
        result = make("FlatMapDataset", [groups], **variants.structure(layouts.flat_specs(stage)))
    else:
        captured = ops.input_positions(stage.definition, "other_arguments")
        inputs = [groups, *stage.inputs[1 + len(captured) :]]
        result = Node(stage.op, inputs, protos.NodeDef(op=stage.op, attr=stage.definition.attr))
    function = protos.FunctionDef()
    group = Node(ARGUMENT)
    graph_defs.fill_function(function, "", make("Identity", [group], T=tf.variant), [(group, ops.VARIANT)], library)
    attrs = result.definition.attr
    for name in ("f", "Targuments"):
        attrs[name].Clear()
    attrs["f"].func.name = library.add("recorded_group", function)
    set_attr(attrs["Targuments"], [])
    result.spec = stage.spec
    return result
