"""Traces a function that returns a dataset, and turns it into the nodes that eager code would have made."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization import _writer
from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.analysis.effects import why_never
from dataset_serialization._graph.ir import functions, graph_defs, layouts, ops, stage_table
from dataset_serialization._graph.ir.pipeline import (
    ARGUMENT,
    OUTPUT,
    Library,
    Node,
    Pipeline,
    constant,
    copy_function,
    make,
    set_attr,
    topological_order,
)
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.capture import resources, whole_graph
from dataset_serialization._options import READ_FILES, WriterOptions
from dataset_serialization._store.core import stored
from dataset_serialization._store.core.stored import Facts, Stored
from dataset_serialization._store.datasets import graph_form
from dataset_serialization._structure import codec, coercion
from dataset_serialization._tensorflow import datasets, runtime, specs, variants

DatasetFn = Callable[[tf.data.Dataset], tf.data.Dataset]

_FILLING_A_TABLE = frozenset({"LookupTableImport", "LookupTableImportV2", "InitializeTable", "InitializeTableV2"})
_FILLING_A_TABLE |= {"InitializeTableFromTextFile", "InitializeTableFromTextFileV2", "InitializeTableFromDataset"}
_NEEDS_PYTHON_VALUES = re.compile(r"`len`|eager mode|Graph execution|[Ss]ymbolic|attribute 'numpy'")


def stored_graph_of(fn: DatasetFn, element_spec: Any, input_document: Any) -> tuple[Stored, Any, str]:
    """Returns the stored graph of `fn`, the spec of its result, and what calls Python in it, if anything does.

    `element_spec` is what `fn` is to see, and `input_document` is the JSON of the spec that clients arrive in.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function from a dataset to a dataset, not {type(fn).__name__}.")
    is_coerced = codec.encode(element_spec) != input_document
    input_spec = codec.decode(input_document, stand_ins=True) if is_coerced else element_spec
    output_specs: list[Any] = []
    variables: list[tf.Variable] = []  # Kept until they are copied.

    def preprocess(variant: tf.Tensor) -> tf.Tensor:
        client: tf.data.Dataset = datasets.VariantDataset(variant, input_spec)
        result = _call(fn, coercion.coerce_dataset_elements(client, element_spec) if is_coerced else client, variables)
        output_specs.append(result.element_spec)
        return datasets.variant_of(result)

    with runtime.on_host(), datasets.without_debug_mode():
        traced = tf.function(preprocess, autograph=False).get_concrete_function(tf.TensorSpec([], tf.variant))
        source = Node(ARGUMENT)
        source.spec = input_spec
        pipeline = _self_contained(traced, source, output_specs[-1])
        header = {
            "kind": stored.PREPROCESSING,
            "element_spec": codec.encode(output_specs[-1]),
            "input_spec": input_document,
        }
        graph, own, parts = graph_form.write(pipeline, header, source)
    facts = Facts(tf.data.UNKNOWN_CARDINALITY, not pipeline.op_names().isdisjoint(ops.BY_EFFECT[READ_FILES]))
    form = Stored(graph, stored.pack(graph, [[part] for part in parts], own), facts).joined()
    return form, output_specs[-1], _python_stage(pipeline)


def _call(fn: DatasetFn, client: tf.data.Dataset, variables: list[tf.Variable]) -> tf.data.Dataset:
    """Calls `fn` during tracing, and explains the errors that tracing causes. New variables go into `variables`."""
    try:
        with runtime.as_if_eager(lambda: RuntimeError("A dataset can be iterated only in eager mode.")) as created:
            result = fn(client)
        variables += created
    except Exception as error:
        if "in user code" in str(error) or not _NEEDS_PYTHON_VALUES.search(str(error)):  # The first is a stage's.
            raise
        raise TypeError(
            "preprocess traces fn once for all clients, so fn cannot take a client's len(), iterate over it, or use "
            "its numbers in Python. Use dataset.cardinality(), which is each client's own, with TensorFlow ops "
            f"such as tf.minimum, tf.cond and dataset.reduce. TensorFlow says: {error}"
        ) from error
    if not datasets.is_dataset(result):
        raise TypeError(f"fn must return a tf.data.Dataset, not a {type(result).__name__}.")
    if datasets.overrides_iteration(result):
        raise TypeError(f"fn returned a {type(result).__name__}, whose own __iter__ cannot be traced.")
    return result


def _self_contained(traced: Any, source: Node, element_spec: Any) -> Pipeline:
    """Returns the traced function's pipeline, with copies of the datasets, tables and variables that it uses."""
    captured = [Node(ARGUMENT) if _is_dataset(tensor) else constant(tensor) for tensor in traced.captured_inputs]
    pipeline = to_pipeline(traced, [source, *captured], element_spec)
    for node, tensor in zip(captured, traced.captured_inputs, strict=True):
        if node.op == ARGUMENT:
            node.become(_captured_dataset(tensor, pipeline))
    _fill_tables(pipeline, source)
    _copy_resources(pipeline)
    return pipeline


def _fill_tables(pipeline: Pipeline, source: Node) -> None:
    """Runs the ops that fill the tables which the function creates, once, and removes them from the pipeline."""
    for node in pipeline.nodes():
        if node.op in _FILLING_A_TABLE and source not in topological_order([node]):
            done = make("OptionalNone")
            done.controls = [node]
            evaluation.evaluate(done, pipeline.library)
            for waiting in pipeline.nodes():
                waiting.controls = [control for control in waiting.controls if control is not node]


def _captured_dataset(tensor: tf.Tensor, pipeline: Pipeline) -> Node:
    """Returns the last stage of a dataset that the function closes over, prepared as the writer would."""
    last = whole_graph.written_stage(tensor)
    flat = () if last is None else tuple(layouts.flat_specs(last))
    if not flat:
        raise SerializationError("fn uses a dataset that TensorFlow cannot write as a graph. Build it inside fn.")
    inner, _ = _writer.prepare(datasets.VariantDataset(tensor, flat), WriterOptions())
    pipeline.library.update(inner.library)
    return inner.root


def _is_dataset(tensor: tf.Tensor) -> bool:
    """Returns whether a captured tensor is a dataset, and not another kind of variant."""
    if tensor.dtype != tf.variant or tensor.shape.rank:
        return False
    try:
        variants.cardinality(tensor)
    except tf.errors.InvalidArgumentError:
        return False
    return True


def _copy_resources(pipeline: Pipeline) -> None:
    """Replaces the variables and tables that the function captured with copies in the pipeline."""
    captured = resources.find(pipeline)
    if None in captured.values():
        raise SerializationError(
            "fn uses an iterator, or another resource that cannot be copied. Only variables and tables can be."
        )
    resources.copy_in(pipeline, captured)


def _python_stage(pipeline: Pipeline) -> str:
    """Says which op keeps the pipeline from leaving this process, or returns "" if none does."""
    for node in pipeline.nodes():
        for definition in (node.definition, *pipeline.library.inside([node])) if node.is_op else ():
            if why := why_never(definition, pipeline.library):
                return f"the op {definition.op} in its stage {pipeline.stage_name(node)} {why}"
    return ""


def to_pipeline(traced: Any, arguments: Sequence[Node], element_spec: Any) -> Pipeline:
    """Returns a concrete function as a pipeline. `arguments` has a node for each argument and captured tensor."""
    library, name = Library(), tf.compat.as_str(traced.name)
    library.add_traced([name])
    effects: list[Node] = []
    [root] = _body(library, name, arguments, effects)
    _inline_calls(library, root, effects)
    root, effects = _without_ordering(root, effects)
    if effects or not root.is_stage:  # A pipeline ends in a stage, and all that runs must lead to it.
        everything = make("Identity", [constant(-1, tf.int64)], T=tf.int64)
        everything.controls = effects
        declared = variants.structure(specs.flat_tensor_specs(element_spec))
        root = make(stage_table.TAKE.op, [root, everything], **declared)
    pipeline = Pipeline(root, library, element_spec)
    _fold_constants(pipeline)
    for node in pipeline.nodes():
        if node.op in ops.BRANCHES and (flat := _elements_of(node, library)):
            for attr, value in variants.structure(flat).items():
                set_attr(node.definition.attr[layouts.BRANCH_PREFIX + attr], value)
    return pipeline


def _elements_of(node: Node, library: Library) -> list[tf.TensorSpec]:
    """Returns the flat specs of a node that gives a dataset. A seed's rewrite needs them to add stages after it."""
    if node.op == "Identity":
        return _elements_of(node.inputs[0], library)
    if node.op not in ops.BRANCHES or node.attr("Tout").list.type != [ops.VARIANT]:
        return layouts.flat_specs(node) if node.spec is None else specs.flat_tensor_specs(node.spec)
    bodies = [
        graph_defs.parse_function(library[f], library, node.inputs[1:]) for f in library.called_by(node.definition)
    ]
    each = [flat for body in bodies if (flat := _elements_of(body.results[0], library))]
    return [first.most_specific_common_supertype(others) for first, *others in zip(*each, strict=True)]


def _body(library: Library, name: str, arguments: Sequence[Node], effects: list[Node]) -> list[Node]:
    """Returns the function's results, and adds what it does besides, such as an assertion, to `effects`."""
    function = copy_function(library[name])
    body = graph_defs.parse_function(function, library, arguments)
    effects += [node for node in body.nodes if node.definition.name in function.control_ret.values()]
    return body.results


def _inline_calls(library: Library, root: Node, effects: list[Node]) -> None:
    """Replaces each call of a `tf.function` that returns a dataset with that function's nodes."""
    # The passes look for stages in the pipeline itself, and not in a function that it calls.
    while True:
        nodes = topological_order([root, *effects])
        call = next(
            (node for node in nodes if node.op in ops.CALLS and ops.VARIANT in node.attr("Tout").list.type), None
        )
        if call is None:
            return
        results = _body(library, call.attr("f").func.name, call.inputs, effects)
        for node in nodes:
            if node is call or (node.op == OUTPUT and node.inputs[0] is call):
                node.become(Node("Identity", [results[node.index]]))  # `_without_ordering` removes it.


def _without_ordering(root: Node, effects: list[Node]) -> tuple[Node, list[Node]]:
    """Removes the `Identity` nodes that tracing adds for ordering. Returns the root and the real effects."""
    for node in topological_order([root, *effects]):
        node.inputs = list(map(_behind_identity, node.inputs))
    return _behind_identity(root), functions.real_effects([root, *effects], effects, passing=("Identity",))


def _behind_identity(node: Node) -> Node:
    return node.inputs[0] if node.op == "Identity" else node


def _fold_constants(pipeline: Pipeline) -> None:
    """Replaces each pure computation on constants with its value."""
    # The passes need to see numbers, such as a shuffle's seeds, that tracing leaves as ops.
    nodes = pipeline.nodes()
    known: set[Node] = set()
    for node in nodes:
        is_value = node.op == "Const" and node.dtype != ops.RESOURCE
        if not node.controls and (is_value or (_is_pure(node) and known.issuperset(node.inputs))):
            known.add(node)
    used = dict.fromkeys(source for node in nodes if node not in known for source in node.inputs if source in known)
    if computed := [
        (node, tf.as_dtype(functions.output_type(node, pipeline.library))) for node in used if node.op != "Const"
    ]:
        _, *values = evaluation.evaluate(make("OptionalNone"), pipeline.library, computed)
        for (node, _), value in zip(computed, values, strict=True):
            node.become(constant(value))


def _is_pure(node: Node) -> bool:
    """Returns whether the node computes a value from its inputs alone."""
    known = ops.signature(node.op)
    if known is None:
        return node.op == OUTPUT
    return node.op in ops.COMPUTE and not (known.is_stage or known.function_attrs or known.definition.is_stateful)
