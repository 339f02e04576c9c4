"""A stored preprocessing, parsed and audited once for all the clients that pass through it."""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from dataset_serialization import _reader
from dataset_serialization._graph.analysis import file_names, randomness
from dataset_serialization._graph.model import evaluation, handles, ops
from dataset_serialization._graph.model.pipeline import Library, Node, Origin, Pipeline, constant, copies_of, make
from dataset_serialization._reader import Allow
from dataset_serialization._store import sampling, stored
from dataset_serialization._store.datasets import decoding, graph_form
from dataset_serialization._store.stored import Stored
from dataset_serialization._structure import codec


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A preprocessing as nodes.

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
        twins = copies_of(self.nodes, {self.client: pipeline.root})
        for stage, number in self.drawing_once.items():
            twins[stage].set_input("seed", own_seed)
            twins[stage].set_input("seed2", constant(number, tf.int64))
        pipeline.library.update(self.library)
        pipeline.root, pipeline.element_spec = twins[self.last_stage], self.element_spec
        return [twins[node] for node in self.nodes]


@functools.lru_cache(maxsize=16)
def of(form: Stored, allow: Allow, has_own_python: bool, depth: int) -> Graph:
    """Parses and audits a step. Which files it may open is judged later, when it has been joined to a client."""
    client = make("OptionalNone")
    pipeline, _ = graph_form.read(form, client)
    pipeline.element_spec = codec.decode(stored.open_graph(form.graph)[0]["element_spec"], stand_ins=True)
    if not has_own_python:  # Such a graph was traced in this process and never stored, so there is nothing to check.
        _reader.approve(pipeline, allow and allow.reading_any_file(), decoding.writer_of(form))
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
