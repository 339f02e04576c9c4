"""Says which nodes draw random numbers, and from which seeds."""

import functools

import numpy as np

from dataset_serialization._graph.ir import graph_defs, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node
from dataset_serialization._tensorflow import protos

# For each stage that has seeds: the attribute that makes it draw anew on every pass, if it has a choice.
SEEDED_STAGES: dict[str, str | None] = {
    **dict.fromkeys(stage_table.SHUFFLING - {stage_table.SHUFFLE_WITHOUT_SEEDS}, "reshuffle_each_iteration"),
    **dict.fromkeys(stage_table.RANDOM_ONCE | stage_table.SAMPLING),
    stage_table.RANDOM.op: "rerandomize_each_iteration",
}
_UNSEEDABLE = frozenset({"NonDeterministicInts", "PhraseTokenize", "Timestamp", stage_table.SHUFFLE_WITHOUT_SEEDS})
_SAMPLES_TOKENS = "samples tokens with a generator of its own"
_NOT_REPLAYABLE = {
    "Timestamp": "reads the clock",
    "PhraseTokenize": _SAMPLES_TOKENS,
    "NonDeterministicInts": "reads the system's entropy",
    **dict.fromkeys(stage_table.FROM_SERVICE, "takes its elements from a service"),
}
_MAY_SAMPLE = frozenset({"SentencepieceTokenizeOp", "SentencepieceTokenizeWithOffsetsOp"})


@functools.lru_cache(maxsize=4096)
def is_random(op: str) -> bool:
    """Whether the op draws random numbers from a state of its own. A stateless random op does not."""
    known = ops.signature(op)
    has_seeds = known is not None and known.definition.is_stateful and "seed2" in known.attrs
    return has_seeds or op in SEEDED_STAGES or op in _UNSEEDABLE


def seeds(node: Node) -> tuple[int | None, int | None]:
    """Returns the two seeds of a random op or stage, with None for one that is computed."""
    if node.op in SEEDED_STAGES:
        return node.scalar("seed"), node.scalar("seed2")
    return node.attr("seed").i, node.attr("seed2").i


def is_unseeded(node: Node) -> bool:
    """Whether the node is random and has no seed, so that it differs between loads."""
    return is_random(node.op) and seeds(node) == (0, 0)


def draws_anew(stage: Node) -> bool:
    """Whether the stage itself gives another order or other numbers on each pass."""
    if stage.op in stage_table.SAMPLING:
        return is_unseeded(stage)
    choice = SEEDED_STAGES.get(stage.op)
    return stage.op in _UNSEEDABLE or bool(choice and stage.attr(choice).b)


def has_epochs(stage: Node) -> bool:
    """Whether the stage's seeds give a fixed series of passes, of which each new iterator takes the next."""
    return stage.op in SEEDED_STAGES and draws_anew(stage) and not is_unseeded(stage)


def is_unseeded_source(stage: Node) -> bool:
    """Whether this is an unseeded `Dataset.random`, which draws once for each pipeline that it is part of."""
    return stage.op in stage_table.RANDOM_ONCE and is_unseeded(stage)


def varies(stage: Node, library: Library) -> bool:
    """Whether two passes over the same input can differ."""
    inner = {definition.op for definition in library.inside([stage])}
    if draws_anew(stage) or any(is_random(op) or op in ops.MUTATIONS for op in inner):
        return True
    return bool(inner & _MAY_SAMPLE) and bool(unseeded_ops([stage], library))


def samples_tokens(node: Node) -> bool:
    """Whether the node is a SentencePiece tokenizer that picks among the best splits at random. It takes no seed."""
    if node.op not in _MAY_SAMPLE or node.attr("return_nbest").b:
        return False
    best = node.scalar("nbest_size")
    return best is None or not np.isin(best, (0, 1)).all()


def why_not_replayable(node: Node) -> str | None:
    """Returns why no seed can decide what the node gives, as words that follow its name; or None if a seed can."""
    return _SAMPLES_TOKENS if samples_tokens(node) else _NOT_REPLAYABLE.get(node.op)


def unseeded_ops(nodes: list[Node], library: Library) -> list[str]:
    """Returns the ops that make two loads of a pipeline differ."""
    random = [node for node in nodes if is_random(node.op)]
    for name in library.reachable(nodes):
        if any(is_random(inner.op) or inner.op in _MAY_SAMPLE for inner in library[name].node_def):
            random += graph_defs.parse_function(library[name], library).nodes
    return sorted({node.op for node in random if is_unseeded(node) or samples_tokens(node)})


def races(stage: Node, library: Library, by_default: bool) -> bool:
    """Whether timing decides the order of the stage's elements. `by_default` is what the options say."""
    racing = (b"false", b"default") if by_default else (b"false",)
    return any(
        ops.attr(definition, "deterministic").s in racing or ops.attr(definition, "sloppy").b
        for definition in (stage.definition, *library.inside([stage]))
    )


def races_by_default(nodes: list[Node]) -> bool:
    """Whether the options let parallel stages give their elements in any order."""
    stages = (node for node in nodes if node.op in stage_table.OPTIONS)
    options = (protos.DatasetOptions.FromString(stage.attr("serialized_options").s) for stage in stages)
    return any(each.HasField("deterministic") and not each.deterministic for each in options)
