"""Takes a client's pipeline, with the steps of its view, to a dataset: audit, guard, seed, bind.

A *template* caches that for the clients of rows, as one function for all those that look alike.

    without:  for each client, build the pipeline, audit it, rewrite it for the seed, and have TensorFlow prepare it
    with:     do that once with placeholders for the rows and the seed, and call the result for each client

The clients then share the functions of their stages too, which an iterator over many of them prepares only once.
"""

import functools
import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from dataset_serialization import _reader
from dataset_serialization._graph.analysis import file_names, randomness
from dataset_serialization._graph.ir import (
    arrays,
    build,
    functions,
    graph_defs,
    handles,
    ops,
    row_functions,
    stage_table,
)
from dataset_serialization._graph.ir.pipeline import (
    Library,
    Node,
    Pipeline,
    constant,
    copies_of,
    copy_function,
    make,
    topological_order,
)
from dataset_serialization._graph.ir.row_sources import RowSource
from dataset_serialization._graph.read import binding, replay
from dataset_serialization._graph.read.seeding import keys
from dataset_serialization._graph.runtime.restored import RestoredDataset
from dataset_serialization._reader import Allow
from dataset_serialization._rows import table as tables
from dataset_serialization._rows.table import Table
from dataset_serialization._store.core import sampling
from dataset_serialization._store.core.stored_rows import RowsFormat
from dataset_serialization._store.datasets import decoding, instantiation
from dataset_serialization._store.datasets.preprocessing import Graph
from dataset_serialization._tensorflow import protos, runtime, specs, variants

_SHUFFLES = stage_table.SHUFFLE | stage_table.SHUFFLE_AND_REPEAT


FIRST_RULES, LATEST_RULES = keys.FIRST_RULES, keys.LATEST_RULES


_MAIN, _PLACEHOLDER = "client", "Placeholder"
_SMALL_CLIENT_BYTES = 2**22


def instantiate(
    pipeline: Pipeline,
    allow: Allow,
    trusted: Collection[Node],
    seed: int | None,
    seed_rules: int,
    is_preprocessed: bool,
) -> tf.data.Dataset:
    """Returns the pipeline's dataset, or raises `NotAllowedError` before anything has run. It uses up the pipeline.

    Args:
        pipeline: a client and its steps, each of which has passed the audit alone.
        allow: the load policy.
        trusted: the nodes of the caller's own functions, which need no grant.
        seed: the client's seed, if it has one.
        seed_rules: the version of the rules by which the seed decides values.
        is_preprocessed: whether any step is a preprocessing.
    """
    with runtime.on_host():
        with_checks = guarded(pipeline, allow, trusted)
        # The dataset runs the pipeline with the checks, and remembers the one without them, for a later write.
        to_remember = rewritten(pipeline, seed, seed_rules, is_preprocessed)
        to_run = to_remember if with_checks is pipeline else rewritten(with_checks, seed, seed_rules, is_preprocessed)
    return binding.bind(to_remember, to_run)


def guarded(pipeline: Pipeline, allow: Allow, trusted: Collection[Node]) -> Pipeline:
    """Audits the files that the pipeline opens, and returns it with the policy's checks, if it needs any."""
    # Each part has passed the audit alone, but only the whole shows which names reach the ops that open files.
    return _reader.approve_joined(pipeline, allow, trusted) if file_names.opens_files(pipeline) else pipeline


def rewritten(pipeline: Pipeline, seed: int | Node | None, seed_rules: int, is_preprocessed: bool) -> Pipeline:
    """Applies the last rewrites, in their order. With no seed, it changes `pipeline` itself."""
    if seed is not None:
        pipeline = with_seed(pipeline, seed, seed_rules)
    if is_preprocessed:  # After the seed, whose values can depend on the number of nodes.
        _allow_empty_shuffles(pipeline)
    return pipeline


def _allow_empty_shuffles(pipeline: Pipeline) -> None:
    """Lets `client.shuffle(client.cardinality())` work on an empty client. TensorFlow refuses a buffer of size 0.

        before:  shuffle(dataset, size)
        after:   shuffle(dataset, 1 if size == 0 and the dataset may be empty else size)

    Only a size that is computed is changed. It changes the pipeline's nodes, and replaces functions in its library.
    """
    nodes, library = pipeline.nodes(), pipeline.library
    _raise_buffer_sizes(nodes)
    for name in library.reachable(nodes):
        function = library[name]
        if any(definition.op in _SHUFFLES for definition in function.node_def):
            body = functions.parse(function, library)
            effects = functions.effects_of(function, body)
            if _raise_buffer_sizes(body.nodes):
                rebuilt = library.pop(functions.add(library, name, body.arguments, body.results, effects, function))
                rebuilt.signature.name = name
                library[name] = rebuilt


def _raise_buffer_sizes(nodes: Iterable[Node]) -> bool:
    """Rewrites the shuffles whose size is computed, and returns whether there were any."""
    shuffles = [node for node in nodes if node.op in _SHUFFLES and node.scalar("buffer_size") is None]
    for shuffle in shuffles:
        dataset, size = shuffle.inputs[:2]
        count = make("DatasetCardinality", [dataset])
        may_be_empty = make("LogicalOr", [_equals(count, 0), _equals(count, int(tf.data.UNKNOWN_CARDINALITY))])
        needs_one = make("LogicalAnd", [_equals(size, 0), may_be_empty])
        shuffle.set_input("buffer_size", make("SelectV2", [needs_one, constant(1, tf.int64), size], T=tf.int64))
    return bool(shuffles)


def _equals(node: Node, number: int) -> Node:
    return make("Equal", [node, constant(number, tf.int64)], T=tf.int64)


def own_seed(client_id: str) -> int:
    """Returns the seed of a preprocessing's unseeded stages that draw once, so that a split by `take` never moves."""
    return sampling.stable_number(f"client {client_id}")


def with_seed(pipeline: Pipeline, seed: int | Node, rules: int = LATEST_RULES) -> Pipeline:
    """Returns a client's pipeline under a seed, with the values that this version of the rules derives."""
    return replay.with_seed(pipeline, seed, keys.Rules(rules, for_client=True))


class TemplateCall(NamedTuple):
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


def template_call(
    rows_format: RowsFormat, table: Table, graphs: tuple[Graph, ...], client_id: str, seed: int | None, seed_rules: int
) -> TemplateCall | None:
    """Returns the client as a call of a template, or None where clients cannot share their ops."""
    layout, held = tables.describe(table)
    is_small = sum(array.nbytes for array in held) <= _SMALL_CLIENT_BYTES
    is_seeded = seed is not None
    template = _template(rows_format, json.dumps(layout), graphs, is_seeded, seed_rules, is_seeded and is_small)
    if template is None:
        return None
    numbers = table.count, instantiation.own_seed(client_id), 0 if seed is None else replay.key_of(seed)
    values = [arrays.to_tensor(array, dtype) for array, dtype in zip(held, template.dtypes, strict=True)]
    return TemplateCall(template, values + [tf.constant(numbers[index], tf.int64) for index in template.numbers_used])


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
