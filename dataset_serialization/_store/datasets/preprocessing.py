"""Traces a view's function once, into the nodes that eager code would have made, and adds them to each client."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization import _misuse, _reader, _writer
from dataset_serialization._errors import SerializationError, parsing
from dataset_serialization._graph.analysis import file_names, randomness
from dataset_serialization._graph.analysis.effects import why_never
from dataset_serialization._graph.ir import functions, graph_defs, handles, layouts, ops, stage_table
from dataset_serialization._graph.ir.pipeline import (
    ARGUMENT,
    OUTPUT,
    Library,
    Node,
    Origin,
    Pipeline,
    constant,
    copies_of,
    copy_function,
    make,
    set_attr,
    topological_order,
)
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.capture import resources, whole_graph
from dataset_serialization._options import READ_FILES, WriterOptions
from dataset_serialization._reader import Allow
from dataset_serialization._store.core import sampling, splits, stored
from dataset_serialization._store.core.splits import Split
from dataset_serialization._store.core.stored import Facts, Stored
from dataset_serialization._store.datasets import graph_form
from dataset_serialization._structure import codec, coercion
from dataset_serialization._tensorflow import datasets, runtime, specs, variants

DatasetFn = Callable[[tf.data.Dataset], tf.data.Dataset]

_FILLING_A_TABLE = frozenset({"LookupTableImport", "LookupTableImportV2", "InitializeTable", "InitializeTableV2"})
_FILLING_A_TABLE |= {"InitializeTableFromTextFile", "InitializeTableFromTextFileV2", "InitializeTableFromDataset"}
_NEEDS_PYTHON_VALUES = re.compile(r"`len`|eager mode|Graph execution|[Ss]ymbolic|attribute 'numpy'")


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """A step of a view that applies a function to each client.

    Attributes:
        form: the function's graph, as a pin stores it.
        element_spec: that of the function's result.
        python_stage: what keeps the graph from leaving this process, if anything does.
        retracing: for such a graph, the arguments of `trace`.
        is_own: whether it is the caller's own function, which needs no grant, and not a graph from a pin.
    """

    form: Stored
    element_spec: Any
    python_stage: str = ""
    retracing: tuple[Any, ...] = ()
    is_own: bool = True

    @property
    def header(self) -> dict[str, Any]:
        return stored.open_graph(self.form.graph)[0]

    @property
    def spec_document(self) -> Any:
        """The JSON of the result's element spec."""
        return self.header["element_spec"]

    def check_takes(self, document: Any) -> None:
        """Raises `ValueError` unless clients whose spec has that JSON are what the function was traced for."""
        if document == self.header["input_spec"]:
            return
        # A class from a script is named by `__main__` or by its file, so the JSON of one spec can differ.
        given, traced = (codec.decode(each, stand_ins=True) for each in (document, self.header["input_spec"]))
        with contextlib.suppress(ValueError):
            if coercion.leaf_order(given, traced) == list(range(len(specs.flatten(given)))):
                return
        raise ValueError(f"Its elements are {given}, and the preprocessing was traced for {traced}. Make a new view.")

    def graph(self, allow: Allow, depth: int) -> "Graph":
        """Returns the step as nodes, audited unless it is the caller's own. `depth` counts the steps before it."""
        return _graph_of(self.form, None if self.is_own else allow, bool(self.python_stage), depth)

    def to_stored(self) -> Stored:
        """Returns the step as a pin holds it, or refuses one that calls Python."""
        if self.python_stage:
            raise SerializationError(
                f"A pin keeps the preprocessing as a graph, but {self.python_stage}. Rewrite that stage with "
                "TensorFlow ops, or apply it to the datasets that the pinned view gives."
            )
        return self.form


Step = Split | Preprocessing


def are_same(steps: Sequence[Step], others: Sequence[Step]) -> bool:
    """Returns whether two views do the same to a client. Two traces of one function count as the same."""

    def stored_forms(some: Sequence[Step]) -> list[Any]:
        return [step if isinstance(step, Split) else step.form[:2] for step in some]

    return stored_forms(steps) == stored_forms(others)


def from_stored(step: Stored) -> Step:
    """Returns a pinned step. A class that is not loaded gets a stand-in, as a replay needs none of the user's code."""
    if split := splits.from_stored(step):
        return split
    with parsing("the pinned preprocessing"):
        header = stored.open_graph(step.graph)[0]
        if header["kind"] != stored.PREPROCESSING or "input_spec" not in header:
            raise ValueError("its graph is of another kind")
        document = header["element_spec"]
    return Preprocessing(step._replace(data=bytes(step.data)), codec.decode(document, stand_ins=True), is_own=False)


def to_state(step: Step) -> dict[str, Any]:
    """Returns what a pickle holds of a step: its graph or, if it has a Python stage, the user's function."""
    if isinstance(step, Split):
        return {"split": step.fields()}
    if step.python_stage:
        return {"trace": step.retracing}
    return {
        "graph": step.form.graph,
        "data": step.form.data,
        "facts": tuple(step.form.facts),
        "spec": step.element_spec,
    }


def from_state(state: dict[str, Any]) -> Step:
    """Returns the step that `to_state` described."""
    if "split" in state:
        return Split(**state["split"])
    if "trace" in state:
        return trace(*state["trace"])
    return Preprocessing(Stored(state["graph"], state["data"], Facts(*state["facts"])), state["spec"])


def trace(fn: DatasetFn, element_spec: Any, input_document: Any) -> Preprocessing:
    """Returns `fn` as a step. It is to see elements of `element_spec`, and clients arrive in `input_document`."""
    form, output_spec, python_stage = _stored_graph_of(fn, element_spec, input_document)
    return Preprocessing(form, output_spec, python_stage, (fn, element_spec, input_document) if python_stage else ())


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A preprocessing as nodes. It is parsed and audited once, for all the clients that pass through it.

    Attributes:
        client: stands for the client, and is not among the `nodes`.
        drawing_once: the unseeded stages that draw once, each with a number that no other has.
    """

    client: Node
    nodes: list[Node]
    library: Library
    element_spec: Any
    drawing_once: dict[Node, int]

    @property
    def last_stage(self) -> Node:
        return self.nodes[-1] if self.nodes else self.client

    def append_to(self, pipeline: Pipeline, own_seed: Node) -> list[Node]:
        """Adds a copy of the graph after the pipeline's last stage, and returns the new nodes."""
        copies = copies_of(self.nodes, {self.client: pipeline.root})
        for stage, number in self.drawing_once.items():
            copies[stage].set_input("seed", own_seed)
            copies[stage].set_input("seed2", constant(number, tf.int64))
        pipeline.library.update(self.library)
        pipeline.root, pipeline.element_spec = copies[self.last_stage], self.element_spec
        return [copies[node] for node in self.nodes]


@functools.lru_cache(maxsize=16)
def _graph_of(form: Stored, allow: Allow, has_own_python: bool, depth: int) -> Graph:
    """Parses and audits a step. Which files it may open is judged later, when it has been joined to a client."""
    client = make("OptionalNone")
    pipeline = graph_form.read(form, client)
    header = stored.open_graph(form.graph)[0]
    pipeline.element_spec = codec.decode(header["element_spec"], stand_ins=True)
    if not has_own_python:  # Such a graph was traced in this process and never stored, so there is nothing to check.
        _reader.approve(pipeline, allow and allow.reading_any_file(), graph_form.writer_of(header))
    _share_unchanging_resources(pipeline)
    nodes = [node for node in pipeline.nodes() if node is not client]
    unseeded = [node for node in nodes if node.op in randomness.SEEDED_STAGES and randomness.is_unseeded(node)]
    once = [stage for stage in unseeded if not randomness.draws_anew(stage)]
    numbers = {stage: sampling.stable_number(f"stage {depth} {index}") for index, stage in enumerate(once)}
    return Graph(client, nodes, pipeline.library, pipeline.element_spec, numbers)


def _share_unchanging_resources(pipeline: Pipeline) -> None:
    """Builds read-only tables and variables once, so that all clients share them."""
    created = handles.created_resources(pipeline.root)
    if any(file_names.opens_files(Pipeline(node, pipeline.library)) for node in created):
        return  # The audit has yet to judge that file.
    nodes = pipeline.nodes()
    filling = {control for node in created for control in node.controls}
    running = [*(node for node in nodes if node not in filling), *pipeline.library.inside(nodes)]
    if created and ops.MUTATIONS.isdisjoint(node.op for node in running):
        wanted = [(node, tf.resource) for node in created]
        _, *values = evaluation.evaluate(make("OptionalNone"), pipeline.library, wanted)
        for node, value in zip(created, values, strict=True):
            node.become(Node("Const", value=value, origin=Origin.RESTORED))


def _stored_graph_of(fn: DatasetFn, element_spec: Any, input_document: Any) -> tuple[Stored, Any, str]:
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
        if is_coerced:
            client = coercion.coerce_dataset_elements(client, element_spec)
        result = _call_while_tracing(fn, client, variables)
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


def _call_while_tracing(fn: DatasetFn, client: tf.data.Dataset, variables: list[tf.Variable]) -> tf.data.Dataset:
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
        raise TypeError(f"fn must return a tf.data.Dataset, not a {_misuse.full_name(result)}.")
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
