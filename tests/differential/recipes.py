"""Random pipelines as plain data, so that one can be drawn by its number, built several times, shrunk and printed."""

import functools
import operator
import random
import warnings
from typing import NamedTuple

from tests.differential import steps, workloads
from tests.differential.given import Given, Trait
from tests.differential.leaves import KINDS

STEPS = steps.SOURCES | steps.STAGES | workloads.SOURCES | workloads.STAGES
# Half of the pipelines mix all of tf.data. The stages between which most faults lie are drawn more often.
_COMMON = ("leaf", "numpy_function", "take", "take more", "zip", "repeat", "reshuffle", "cache", "concatenate")
_ANYTHING = [*steps.SOURCES, *steps.SOURCES, *workloads.SOURCES], [*steps.STAGES, *workloads.STAGES, *_COMMON * 4]
# The others look like training code, and have the stages that the reader's options move past or rebuild.
_USUAL = ("batch", "batch", "repeat", "repeat forever", "reshuffle", "prefetch", "leaf")
_OCCASIONAL = ("filter", "take more", "skip", "cache", "zip", "sample", "parallel leaf", "unbatch", "numpy_function")
_TRAINING = list(workloads.SOURCES), [*workloads.STAGES, *_USUAL * 5, *_OCCASIONAL, "unseeded reshuffle"]
_WRITER_OPTIONS = [{}] * 5 + [
    {"compression": "deflate"},
    {"embed_files": True},
    {"record": "all"},
    {"record": "frozen"},
]
_MOST_PULLED = 60  # From an endless dataset, by a stage that could otherwise wait for ever.
_NEVER_WAITING = {"leaf", "numpy_function", "py_function", "take", "take more", "skip", "shard", "prefetch", "zip"}
_NEVER_WAITING |= {"batch", "reshuffle", "fixed shuffle", "enumerate", "scan", "window", "choose", "sample", "cache"}
_NEVER_WAITING |= {"unseeded reshuffle", "parallel leaf", *workloads.STAGES} - {"buckets"}


class Line(NamedTuple):
    """One step. `a` and `b` are the positions of the lines that it reads."""

    step: str
    n: int
    kind: str
    a: int = 0
    b: int = 0

    @property
    def inputs(self):
        return (self.a, self.b)[: STEPS[self.step].inputs]


class Case(NamedTuple):
    """A pipeline, and how it is written and read.

    Attributes:
        recipe: its lines, of which the last is the pipeline.
        passes_before: how many passes the sender makes before the write.
        maps_seeded: whether `mmap` goes with the seeded load that has `shard` and `skip`, or with the other.
        resumes_at: how many elements come before the checkpoint.
        also_without_seed: whether the other options are checked a second time, with no seed.
        epochs: the passes that the seeded shard joins, if the pipeline ends.
        also_by_source: whether the shards of `shard_by="source"` are checked too.
    """

    recipe: list[Line]
    writer_options: dict
    through_file: bool = False
    passes_before: int = 0
    seed: int = 1
    shard: tuple[int, int] = (1, 2)
    skip: int = 1
    maps_seeded: bool = True
    resumes_at: int = 1
    also_without_seed: bool = True
    epochs: range | None = None
    start: int = 0
    even_shards: bool = False
    also_by_source: bool = False


def case(number):
    """Returns the case with that number. It is the same in every process, for as long as the steps stay the same."""
    draw = random.Random(number)
    sources, stages = _TRAINING if number % 2 else _ANYTHING

    def line(names, *inputs):
        step = draw.choice(names)
        # One step with no seed hides all the sender's values from the comparison, so those are rarer.
        step = draw.choice(names) if Trait.FRESH in STEPS[step].traits and draw.random() < 0.4 else step
        return Line(step, draw.randint(1, 5), draw.choice(list(KINDS)), *inputs)

    lines = [line(sources) for _ in range(draw.randint(1, 2))]
    for _ in range(draw.choice([1, 2, 2, 3, 3, 4, 4, 6])):
        last, other = len(lines) - 1, draw.randrange(len(lines))
        lines.append(line(stages, last, other))
        if len(lines[-1].inputs) == 2 and draw.random() < 0.5:
            lines[-1] = lines[-1]._replace(a=other, b=last)
    count = draw.choice([1, 2, 2, 3, 4])
    return Case(
        _only_used(lines),
        draw.choice(_WRITER_OPTIONS),
        through_file=draw.random() < 0.5,
        passes_before=draw.randint(0, 1),
        seed=draw.choice([draw.randint(0, 9), draw.randint(-(2**70), 2**70)]),
        shard=(draw.randrange(count), count),
        skip=draw.choice([0, 0, 1, 1, 2, 3, 7]),
        maps_seeded=draw.random() < 0.5,
        resumes_at=draw.randint(0, 4),
        also_without_seed=draw.random() < 0.3,
        epochs=draw.choice([None, range(1), range(2), range(2), range(1, 2)]),
        start=draw.choice([0, 0, 1, 2, 5]),
        even_shards=draw.random() < 0.4,
        also_by_source=draw.random() < 0.3,
    )


def _only_used(recipe):
    kept = sorted(used(recipe))
    lines = [recipe[at] for at in kept]
    return [Line(*line[:3], *map(kept.index, line.inputs)) for line in lines]


def shorter(recipe):
    """Yields each recipe that leaves out one stage, and reads one of that stage's inputs in its place."""
    for position, line in reversed(list(enumerate(recipe))):
        for source in dict.fromkeys(line.inputs):
            if position == len(recipe) - 1:
                yield _only_used(recipe[: source + 1])
            else:
                inputs = [[source if at == position else at for at in other.inputs] for other in recipe]
                yield _only_used([Line(*other[:3], *reads) for other, reads in zip(recipe, inputs, strict=True)])


def used(recipe, position=-1):
    """Returns the positions of a line and of all that it reads."""
    return {position % len(recipe)}.union(*(used(recipe, source) for source in recipe[position].inputs))


def traits(recipe, position=-1):
    return functools.reduce(operator.or_, (STEPS[recipe[at].step].traits for at in used(recipe, position)))


def comes_before(recipe, earlier, later):
    """Whether a line with one of the traits `later` reads a line with one of the traits `earlier`."""
    lines = [recipe[at] for at in used(recipe) if STEPS[recipe[at].step].traits & later]
    return any(traits(recipe, source) & earlier for line in lines for source in line.inputs)


def build(recipe, folder):
    built = {}
    for position in sorted(used(recipe)):
        line = recipe[position]
        inputs = [built[source] for source in line.inputs]
        if line.step not in _NEVER_WAITING:
            endless = [Trait.ENDLESS in traits(recipe, source) for source in line.inputs]
            inputs = [d.take(_MOST_PULLED) if is_endless else d for d, is_endless in zip(inputs, endless, strict=True)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TensorFlow's own, about its older stages.
            built[position] = STEPS[line.step].build(Given(*[*inputs, None, None][:2], line.n, line.kind, str(folder)))
    return built[len(recipe) - 1]
