"""The seeds that a client is loaded with."""

from dataset_serialization._graph.ir.pipeline import Node, Pipeline
from dataset_serialization._graph.read import replay
from dataset_serialization._graph.read.seeding import keys
from dataset_serialization._store.core import sampling

FIRST_RULES, LATEST_RULES = keys.FIRST_RULES, keys.LATEST_RULES


def own_seed(client_id: str) -> int:
    """For the unseeded stages of a preprocessing that draw once. If loads differed, a split by `take` would move."""
    return sampling.stable_number(f"client {client_id}")


def with_seed(pipeline: Pipeline, seed: int | Node, rules: int = LATEST_RULES) -> Pipeline:
    """Returns a client's pipeline under a seed, with the values that this version of the rules derives."""
    return replay.with_seed(pipeline, seed, keys.Rules(rules, for_client=True))
