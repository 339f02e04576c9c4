"""Caches the way from a client of rows to its dataset, as one function for all the clients that look alike.

    without:  for each client, build the pipeline, audit it, rewrite it for the seed, and have TensorFlow prepare it
    with:     do that once with placeholders for the rows and the seed, and call the result for each client

The clients also share the functions of their stages, which an iterator over many of them prepares only once.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from dataset_serialization._graph.analysis import file_names, randomness
from dataset_serialization._graph.ir import arrays, build, graph_defs, handles, ops, row_functions, stage_table
from dataset_serialization._graph.ir.pipeline import (
    Library,
    Node,
    Pipeline,
    copies_of,
    copy_function,
    make,
    topological_order,
)
from dataset_serialization._graph.ir.row_sources import RowSource
from dataset_serialization._graph.read import replay
from dataset_serialization._graph.runtime.restored import RestoredDataset
from dataset_serialization._rows import table as tables
from dataset_serialization._rows.table import Table
from dataset_serialization._store.core.stored_rows import RowsFormat
from dataset_serialization._store.datasets import decoding, instantiation
from dataset_serialization._store.datasets.preprocessing import Graph
from dataset_serialization._tensorflow import protos, runtime, specs, variants

_MAIN, _PLACEHOLDER = "client", "Placeholder"
_SMALL_CLIENT_BYTES = 2**22


class Call(NamedTuple):
    """A template, and one client's values for it."""

    template: "_Template"
    values: list[tf.Tensor]

    def variant(self) -> tf.Tensor:
        """Calls the template, and returns the variant tensor of the client's dataset."""
        return self.template.function(self.values + self.template.captured)

    def dataset(self, element_spec: Any) -> tf.data.Dataset:
        """Returns the client's dataset, with the pipeline that it needs in order to be written again."""
        template = self.template
        given = {
            node: Node("Const", value=value) for node, value in zip(template.placeholders, self.values, strict=True)
        }
        copies = copies_of(template.nodes, given)
        return RestoredDataset(self.variant(), Pipeline(copies[template.nodes[-1]], template.library, element_spec))


def call_for(
    rows_format: RowsFormat, table: Table, graphs: tuple[Graph, ...], client_id: str, seed: int | None, seed_rules: int
) -> Call | None:
    """Returns the client as a call of a template, or None where clients cannot share their ops."""
    layout, held = tables.describe(table)
    is_small = sum(array.nbytes for array in held) <= _SMALL_CLIENT_BYTES
    is_seeded = seed is not None
    template = _template(rows_format, json.dumps(layout), graphs, is_seeded, seed_rules, is_seeded and is_small)
    if template is None:
        return None
    numbers = table.count, instantiation.own_seed(client_id), 0 if seed is None else replay.key_of(seed)
    values = [arrays.to_tensor(array, dtype) for array, dtype in zip(held, template.dtypes, strict=True)]
    return Call(template, values + [tf.constant(numbers[index], tf.int64) for index in template.numbers_used])


class _Template(NamedTuple):
    """A function from a client's arrays and numbers to its dataset, and the nodes that it was made from.

    Attributes:
        placeholders: the nodes that stand for a client's arrays, and then for the numbers that are used.
        nodes: all the others, with the last stage last.
        dtypes: those of the arrays.
        numbers_used: which it takes of the count of rows (0), the client's own seed (1) and the round's seed (2).
        captured: the tensors and tables that are the same for all clients.
    """

    function: runtime.Registered
    placeholders: list[Node]
    nodes: list[Node]
    library: Library
    dtypes: list[tf.DType]
    numbers_used: list[int]
    captured: list[tf.Tensor]


@functools.lru_cache(maxsize=32)
def _template(
    rows_format: RowsFormat,
    layout: str,
    graphs: tuple[Graph, ...],
    is_seeded: bool,
    seed_rules: int,
    starts_quickly: bool,
) -> _Template | None:
    """Builds the template for the clients whose rows have that layout, or returns None if they cannot share one."""
    fields = row_functions.fields_by_array(rows_format.leaves, json.loads(layout))
    dtypes = [tf.as_dtype(fields[index].dtype) for index in range(len(fields))]
    every_placeholder = [
        make(_PLACEHOLDER, dtype=dtype, _position=at) for at, dtype in enumerate([*dtypes, *[tf.int64] * 3])
    ]
    *placeholders, count, own_seed, seed = every_placeholder
    source = RowSource(rows_format.leaves, json.loads(layout), placeholders)
    pipeline = decoding.rows_pipeline(rows_format, source, count)
    for graph in graphs:
        graph.append_to(pipeline, own_seed)
    if file_names.opens_files(pipeline):  # The audit has to see each client's names of files.
        return None
    pipeline = instantiation.rewritten(pipeline, seed if is_seeded else None, seed_rules, bool(graphs))
    root = _starting_quickly(pipeline.root, pipeline.element_spec) if starts_quickly else pipeline.root
    for node in topological_order([root]):  # The rewrite has copied the placeholders.
        node.inputs = [
            every_placeholder[one.attr("_position").i] if one.op == _PLACEHOLDER else one for one in node.inputs
        ]
    nodes, library = topological_order([root]), pipeline.library
    inside = [Node(definition.op, definition=definition) for definition in library.inside(nodes)]
    if any(map(_is_seeded_op, nodes + inside)) or any(node.op in ops.MUTATIONS for node in inside):
        return None
    numbers = count, own_seed, seed
    used = [index for index, node in enumerate(numbers) if node in nodes]
    placeholders = [*placeholders, *(numbers[index] for index in used)]
    captured = [node for node in nodes if node.op == "Const" and node.value is not None and node not in placeholders]
    function = _register(root, library, placeholders + captured)
    others = [node for node in nodes if node not in placeholders]
    return _Template(function, placeholders, others, library, dtypes, used, [node.tensor() for node in captured])


def _is_seeded_op(node: Node) -> bool:
    """Returns whether the node is a random op with a seed of its own."""
    # Its state is in its kernel, so clients that shared a function would continue one another's sequence.
    return randomness.is_random(node.op) and not node.is_stage and not randomness.is_unseeded(node)


def _starting_quickly(root: Node, element_spec: Any) -> Node:
    """Adds a stage that turns off tf.data's optimizer and tuner, unless the pipeline's own options ask for them."""
    # For a small client, they take longer than the pass itself.
    settings = variants.unoptimized()
    settings.MergeFrom(build.options_of(root))
    declared = variants.structure(specs.flat_tensor_specs(element_spec))
    return make(stage_table.OPTIONS.op, [root], serialized_options=settings.SerializeToString(), **declared)


def _register(root: Node, library: Library, arguments: Sequence[Node]) -> runtime.Registered:
    """Registers the function from the arguments to `root` with TensorFlow, with the functions that it calls."""
    own = Library({name: copy_function(library[name]) for name in library.reachable(topological_order([root]))})
    for function in filter(_only_builds_stages, own.values()):
        runtime.skip_optimizer(function)
    own[_MAIN] = protos.FunctionDef()
    graph_defs.fill_function(own[_MAIN], _MAIN, root, [(node, node.dtype) for node in arguments], library)
    # Templates share their steps, and each needs names of its own for their functions.
    renamed = Pipeline(Node(_MAIN, definition=protos.NodeDef(op=_MAIN)), own)
    handles.isolate(renamed)
    return runtime.Registered(list(renamed.library.values()))


def _only_builds_stages(function: protos.FunctionDef) -> bool:
    """Returns whether a function only builds stages and computes integers."""
    # The optimizer has nothing to gain in such a function, and no float whose rounding it could change.
    nodes = [Node(definition.op, definition=definition) for definition in function.node_def]
    others = (node for node in nodes if not node.is_stage)
    return any(node.is_stage for node in nodes) and all(_computes_integers(node) for node in others)


def _computes_integers(node: Node) -> bool:
    """Returns whether the node is a known op on integers and booleans that calls no function."""
    known = ops.signature(node.op)
    if known is None or known.function_attrs:
        return False
    types = (value.type for value in node.definition.attr.values() if value.HasField("type"))
    return all(dtype.is_integer or dtype.is_bool for dtype in map(tf.as_dtype, types))
