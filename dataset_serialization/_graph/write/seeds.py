"""Writes down the seeds that unseeded stages drew once and keep, so that the receiver does not draw others.

    before: shuffle(seed=0, seed2=0, reshuffle_each_iteration=False)
    after:  shuffle(seed=8141..., seed2=-3027..., reshuffle_each_iteration=False)

To TensorFlow, two zeros mean "draw seeds". What it drew shows only in the saved state of an iterator.
"""

import collections
import secrets
import threading
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import build, layouts, stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline, constant, topological_order
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.capture import whole_graph
from dataset_serialization._graph.write.recording import frozen_randomness
from dataset_serialization._tensorflow import specs, tensors, variants
from dataset_serialization._tensorflow.variants import IteratorState

# Reading one slot of a shuffle's buffer takes as long as writing about this many bytes of a graph.
_BYTES_FOR_A_SLOT = 2**12
_SMALL_BUFFER = 100
_MOST_GRAPH_BYTES = 2**29
# A new iterator of these leaves its input closed until an element is asked for.
_OPENING_LATER = stage_table.SHUFFLE | stage_table.SHUFFLE_AND_REPEAT | stage_table.STORING
# A dataset keeps the seeds of its random sources, so they are read once, by one thread.
_source_seeds: tensors.Notes[list[variants.Seeds] | None] = tensors.Notes()
# What the writer drew for a source whose seeds are hidden. It is kept, so that splits that are written apart agree.
_drawn: tensors.Notes[int] = tensors.Notes()
_lock = threading.RLock()


def pin(pipeline: Pipeline) -> None:
    """Gives each unseeded stage that draws once the seeds that the sender's has, where an iterator shows them."""
    nodes = pipeline.nodes()
    seeded = [node for node in nodes if node.op in randomness.SEEDED_STAGES]
    fixed = [node for node in seeded if not randomness.draws_anew(node) and randomness.is_unseeded(node)]
    sources = [node for node in fixed if randomness.is_unseeded_source(node)]
    for stage in fixed:
        if stage not in sources:
            _pin_stage(stage, pipeline)
    if sources and pipeline.root.built is not None:
        _pin_sources(pipeline, any(map(randomness.has_epochs, seeded)))


def draw_hidden(pipeline: Pipeline, to_record: Collection[Node] = ()) -> None:
    """Draws seeds for each unseeded `Dataset.random` that `pin` did not reach, so that all receivers get the same.

    tf.data draws anew for each branch that reads the source, so each branch gets a source of its own here too. They
    still share a seeded reshuffle, at whose epochs they take turns, and the stages in `to_record`.
    """
    can_fill = frozen_randomness.keeps_values(pipeline.library)
    leads_to_source: set[Node] = set()
    for node in topological_order([pipeline.root], can_fill):
        if randomness.is_unseeded_source(node) or not (can_fill(node) or leads_to_source.isdisjoint(node.inputs)):
            leads_to_source.add(node)
    if pipeline.root not in leads_to_source:
        return
    branches: collections.Counter[int] = collections.Counter()
    originals = {node: node.copy() for node in leads_to_source}
    seen, pending = {pipeline.root}, [(pipeline.root, pipeline.root.built)]
    while pending:
        node, holder = pending.pop()
        # Behind `from_variant` a source has no variant of its own, and the next stage that has one stands for it.
        holder, node.built = holder if node.built is None else node.built, None
        if randomness.is_unseeded_source(node):
            branches[id(holder)] += 1
            _set_seeds(node, (_drawn_for(holder), branches[id(holder)]))
        for position, source in reversed(list(enumerate(node.inputs))):
            if source not in leads_to_source:
                continue
            if source in seen:
                if randomness.has_epochs(source) or source in to_record:
                    continue
                source = node.inputs[position] = originals[source].copy()
            seen.add(source)
            pending.append((source, holder))


def _drawn_for(variant: tf.Tensor | None) -> int:
    """Returns a random seed, which is the same each time for one variant."""
    if variant is None:
        return secrets.randbits(62)
    with _lock:
        if variant not in _drawn:
            _drawn[variant] = secrets.randbits(62)
        return _drawn[variant]


def _set_seeds(stage: Node, seeds: variants.Seeds) -> None:
    for name, seed in zip(("seed", "seed2"), seeds, strict=True):
        stage.set_input(name, constant(seed, tf.int64))


def _pin_stage(stage: Node, pipeline: Pipeline) -> None:
    """Pins a stage that is not a source. A new iterator shows its seeds, and does not touch its input.

    Saving that iterator takes time for each slot of a shuffle's buffer. So a large shuffle is asked through a probe: a
    shuffle of one number that shares its seed generator.
    """
    flat, slots = layouts.flat_specs(stage), stage.scalar("buffer_size") or 0
    probe = None
    if stage.input("input_dataset") and (stage.built is None or slots > _SMALL_BUFFER):
        most_bytes = min(slots * _BYTES_FOR_A_SLOT, _MOST_GRAPH_BYTES)
        probe = whole_graph.over_another_input(stage, build.numbers(0, 1), most_bytes)
    if probe is not None:
        flat = [build.NUMBER]
        if slots:
            probe.set_input("buffer_size", constant(1, tf.int64))
    variant = variants.without_lookahead(evaluation.variant_of(probe or stage, pipeline.library))
    _set_seeds(stage, IteratorState(variant, flat).first_seeds())


def _pin_sources(pipeline: Pipeline, has_epochs: bool) -> None:
    """Pins each `Dataset.random` that a new iterator reaches.

    Its seeds are drawn when tf.data optimizes the whole pipeline, once for each branch that it is in. So only an
    iterator of the last stage shows them, and each branch gets nodes of its own.
    """
    root, sources = _separate_branches(pipeline.root)
    if not sources:
        return
    variant = pipeline.root.built
    with _lock:
        if variant not in _source_seeds:
            _source_seeds[variant] = _read_source_seeds(variant, pipeline.element_spec, has_epochs)
    drawn = _source_seeds[variant]
    if drawn is not None and len(drawn) == len(sources):
        for source, seeds in zip(sources, drawn, strict=True):
            if randomness.is_unseeded_source(source):
                _set_seeds(source, seeds)
        pipeline.root = root


def _read_source_seeds(variant: tf.Tensor, element_spec: Any, has_epochs: bool) -> list[variants.Seeds] | None:
    """Returns the seeds of the random sources that a new iterator opens, or None if they cannot be read.

    The iterator must leave no trace, so the epochs that it starts are taken back.
    """
    if variants.starts_warm(variant):
        return None
    flat = specs.flat_tensor_specs(element_spec)
    try:
        first = IteratorState(variant, flat)
        if has_epochs:
            first.take_back_epochs(IteratorState(variant, flat))
    except tf.errors.OpError:  # Some stage cannot show its state.
        return None
    return first.seeds_of_random_sources()


def _opened_at_once(stage: Node) -> Iterator[int]:
    """Yields the positions of the inputs that a new iterator of the stage opens."""
    if stage.op in _OPENING_LATER:
        return
    if stage.op in stage_table.ZIP | stage_table.CHOOSE:
        yield from range(len(stage.inputs))
    elif stage.input("input_dataset"):
        yield 0


def _separate_branches(root: Node) -> tuple[Node, list[Node]]:
    """Copies each path to a random source. Returns the new root and the sources, from left to right."""
    leads_to_source: set[Node] = set()
    for node in topological_order([root]):
        opened = (node.inputs[position] for position in _opened_at_once(node))
        if node.op in stage_table.RANDOM or any(source in leads_to_source for source in opened):
            leads_to_source.add(node)
    if root not in leads_to_source:
        return root, []
    sources, pending = [], [new_root := root.copy()]
    while pending:
        node = pending.pop()
        if node.op in stage_table.RANDOM and not randomness.is_unseeded_source(node):
            sources.append(node)
            continue
        node.built = None  # Run alone, the sender's stage would draw other seeds.
        if node.op in stage_table.RANDOM:
            sources.append(node)
        for position in reversed(list(_opened_at_once(node))):
            source = node.inputs[position]
            if source in leads_to_source:
                # A source that draws anew on each pass shares its epochs among the branches.
                node.inputs[position] = source if randomness.draws_anew(source) else source.copy()
                pending.append(node.inputs[position])
    return new_root, sources
