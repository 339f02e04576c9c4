"""Takes a client's pipeline, with the steps of its view, to a dataset: audit, guard, seed, bind."""

from collections.abc import Collection, Iterable

import tensorflow as tf

from dataset_serialization import _reader
from dataset_serialization._graph.analysis import file_names
from dataset_serialization._graph.ir import functions, stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline, constant, make
from dataset_serialization._graph.read import binding, replay
from dataset_serialization._graph.read.seeding import keys
from dataset_serialization._reader import Allow
from dataset_serialization._store.core import sampling
from dataset_serialization._tensorflow import runtime

_SHUFFLES = stage_table.SHUFFLE | stage_table.SHUFFLE_AND_REPEAT


FIRST_RULES, LATEST_RULES = keys.FIRST_RULES, keys.LATEST_RULES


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
