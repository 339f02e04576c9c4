"""Lets `client.shuffle(client.cardinality())` work on an empty client. TensorFlow refuses a buffer of no elements.

    before:  shuffle(dataset, size)
    after:   shuffle(dataset, 1 if size == 0 and the dataset may be empty else size)

Only a size that is computed is changed. This runs after a seed's rewrite, so that it changes no seeded value.
"""

from collections.abc import Iterable

import tensorflow as tf

from dataset_serialization._graph.loading.replay import functions
from dataset_serialization._graph.model import ops
from dataset_serialization._graph.model.pipeline import Node, Pipeline, constant, make

_SHUFFLES = ops.SHUFFLES | {"ShuffleAndRepeatDataset", "ShuffleAndRepeatDatasetV2"}


def allow(pipeline: Pipeline) -> None:
    """Changes the pipeline's nodes, and replaces functions in its library."""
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
    """Returns whether any of the nodes is a shuffle with a computed size."""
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
