"""A view's function, traced once into a graph that takes any client."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization import _writer
from dataset_serialization._errors import SerializationError, parsing
from dataset_serialization._graph.analysis import effects
from dataset_serialization._graph.capture import resources, whole_graph
from dataset_serialization._graph.model import evaluation, layouts, ops
from dataset_serialization._graph.model.pipeline import ARGUMENT, Node, Pipeline, constant, in_order, make
from dataset_serialization._graph.passes import resource_copies
from dataset_serialization._options import READ_FILES, WriterOptions
from dataset_serialization._reader import Allow
from dataset_serialization._store import splits, stored
from dataset_serialization._store.datasets import folding, graph_form, step_graphs
from dataset_serialization._store.splits import Split
from dataset_serialization._store.stored import Facts, Stored
from dataset_serialization._structure import codec, coercion
from dataset_serialization._tensorflow import datasets, runtime, specs, tracing, variants

_NEEDS_PYTHON_VALUES = re.compile(r"`len`|eager mode|Graph execution|[Ss]ymbolic|attribute 'numpy'")


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """A step of a view.

    Attributes:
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

    def graph(self, allow: Allow, depth: int) -> step_graphs.Graph:
        """Returns the step as nodes, audited unless it is the caller's own. `depth` counts the steps before it."""
        return step_graphs.of(self.form, None if self.is_own else allow, bool(self.python_stage), depth)

    def to_stored(self) -> Stored:
        if self.python_stage:
            raise SerializationError(
                f"A pin keeps the preprocessing as a graph, but {self.python_stage}. Rewrite that stage with "
                "TensorFlow ops, or apply it to the datasets that the pinned view gives."
            )
        return self.form


Step = Split | Preprocessing


def are_same(steps: Sequence[Step], others: Sequence[Step]) -> bool:
    """Whether two views do the same to a client. Two traces of one function count as the same."""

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
    """Returns what a pickle holds. Only a Python stage makes that the user's function."""
    if isinstance(step, Split):
        return {"split": vars(step)}
    if step.python_stage:
        return {"trace": step.retracing}
    return {
        "graph": step.form.graph,
        "data": step.form.data,
        "facts": tuple(step.form.facts),
        "spec": step.element_spec,
    }


def from_state(state: dict[str, Any]) -> Step:
    if "split" in state:
        return Split(**state["split"])
    if "trace" in state:
        return trace(*state["trace"])
    return Preprocessing(Stored(state["graph"], state["data"], Facts(*state["facts"])), state["spec"])


def trace(fn: Callable[[tf.data.Dataset], tf.data.Dataset], element_spec: Any, input_document: Any) -> Preprocessing:
    """Takes the spec that `fn` is to see, and the JSON of the one that clients arrive in."""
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
        pipeline = _to_pipeline(traced, source, output_specs[-1])
        header = {
            "kind": stored.PREPROCESSING,
            "element_spec": codec.encode(output_specs[-1]),
            "input_spec": input_document,
        }
        graph, own, parts = graph_form.write(pipeline, header, source)
    facts = Facts(tf.data.UNKNOWN_CARDINALITY, not pipeline.op_names().isdisjoint(ops.BY_EFFECT[READ_FILES]))
    form = Stored(graph, stored.pack(graph, [[part] for part in parts], own), facts).joined()
    python_stage = _python_stage(pipeline)
    return Preprocessing(form, output_specs[-1], python_stage, (fn, element_spec, input_document) * bool(python_stage))


def _call(
    fn: Callable[[tf.data.Dataset], tf.data.Dataset], client: tf.data.Dataset, variables: list[tf.Variable]
) -> tf.data.Dataset:
    try:
        with tracing.as_if_eager(lambda: RuntimeError("A dataset can be iterated only in eager mode.")) as created:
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


def _to_pipeline(traced: Any, source: Node, element_spec: Any) -> Pipeline:
    captured = [Node(ARGUMENT) if _is_dataset(tensor) else constant(tensor) for tensor in traced.captured_inputs]
    pipeline = folding.to_pipeline(traced, [source, *captured], element_spec)
    for node, tensor in zip(captured, traced.captured_inputs, strict=True):
        if node.op == ARGUMENT:
            node.become(_captured_dataset(tensor, pipeline))
    _fill_tables(pipeline, source)
    _copy_resources(pipeline)
    return pipeline


def _fill_tables(pipeline: Pipeline, source: Node) -> None:
    """A table that the function creates is empty until an op of the function has run. That runs now, and only now."""
    for node in pipeline.nodes():
        if node.op.startswith(("LookupTableImport", "InitializeTable")) and source not in in_order([node]):
            done = make("OptionalNone")
            done.controls = [node]
            evaluation.evaluate(done, pipeline.library)
            for waiting in pipeline.nodes():
                waiting.controls = [control for control in waiting.controls if control is not node]


def _captured_dataset(tensor: tf.Tensor, pipeline: Pipeline) -> Node:
    """A dataset that the function closes over is written as any other would be."""
    last = whole_graph.written_stage(tensor)
    flat = () if last is None else tuple(layouts.flat_specs(last))
    if not flat:
        raise SerializationError("fn uses a dataset that TensorFlow cannot write as a graph. Build it inside fn.")
    inner, _ = _writer.prepare(datasets.VariantDataset(tensor, flat), WriterOptions())
    pipeline.library.update(inner.library)
    return inner.root


def _is_dataset(tensor: tf.Tensor) -> bool:
    if tensor.dtype != tf.variant or tensor.shape.rank:
        return False
    try:
        variants.cardinality(tensor)
    except tf.errors.InvalidArgumentError:
        return False
    return True


def _copy_resources(pipeline: Pipeline) -> None:
    captured = resources.find(pipeline)
    if None in captured.values():
        raise SerializationError(
            "fn uses an iterator, or another resource that cannot be copied. Only variables and tables can be."
        )
    resource_copies.copy_in(pipeline, captured)


def _python_stage(pipeline: Pipeline) -> str:
    for node in pipeline.nodes():
        for definition in (node.definition, *pipeline.library.inside([node])) if node.is_op else ():
            if why := effects.why_never(definition, pipeline.library):
                return f"the op {definition.op} in its stage {pipeline.stage_name(node)} {why}"
    return ""
