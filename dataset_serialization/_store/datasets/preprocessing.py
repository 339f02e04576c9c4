"""Holds a view's function as a graph that takes any client. `tracing` makes the graph."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization import _reader
from dataset_serialization._errors import SerializationError, parsing
from dataset_serialization._graph.analysis import file_names, randomness
from dataset_serialization._graph.ir import handles, ops
from dataset_serialization._graph.ir.pipeline import (
    Library,
    Node,
    Origin,
    Pipeline,
    constant,
    copies_of,
    make,
)
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._reader import Allow
from dataset_serialization._store.core import sampling, splits, stored
from dataset_serialization._store.core.splits import Split
from dataset_serialization._store.core.stored import Facts, Stored
from dataset_serialization._store.datasets import graph_form, tracing
from dataset_serialization._structure import codec, coercion
from dataset_serialization._tensorflow import specs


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


def trace(fn: tracing.DatasetFn, element_spec: Any, input_document: Any) -> Preprocessing:
    """Returns `fn` as a step. It is to see elements of `element_spec`, and clients arrive in `input_document`."""
    form, output_spec, python_stage = tracing.stored_graph_of(fn, element_spec, input_document)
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
