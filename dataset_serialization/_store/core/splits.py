"""Decides which of a client's examples are on each side of a split by "examples" or by "order"."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dataset_serialization._errors import parsing
from dataset_serialization._rows.table import Table
from dataset_serialization._store.core import arguments, sampling, stored
from dataset_serialization._store.core.source import Entry
from dataset_serialization._store.core.stored import Facts, Stored


@dataclasses.dataclass(frozen=True)
class Split:
    """One side of a split, as a step of a view.

    Attributes:
        fraction: the share of the examples that is on the test side.
        seed: chooses those examples.
        depth: how many splits come before it, so that a second one with the same seed draws anew.
        is_test: whether this is the test side.
        by_order: whether the test side is the last examples, and not random ones.
    """

    fraction: float
    seed: int
    depth: int
    is_test: bool
    by_order: bool = False

    def keeps(self, client_id: str, count: int) -> np.ndarray:
        """Returns, for each of the client's examples, whether it is on this side."""
        is_test = np.zeros(count, bool)
        if self.by_order:
            order = np.arange(count)[::-1]
        else:
            order = sampling.permutation(f"examples {self.seed} {self.depth} {client_id}", count)
        is_test[order[: sampling.held_out(self.fraction, count)]] = True
        return is_test == self.is_test

    def size(self, count: int) -> int:
        """Returns how many of `count` examples are on this side."""
        held_out = sampling.held_out(self.fraction, count)
        return held_out if self.is_test else count - held_out

    def apply(self, client_id: str, table: Table) -> Table:
        """Returns the rows that are on this side, in their order."""
        return table[np.flatnonzero(self.keeps(client_id, table.count))]

    def fields(self) -> dict[str, Any]:
        """Returns what a pin or a pickle holds. A split by examples keeps the fields that it had in release 2."""
        return {name: value for name, value in vars(self).items() if name != "by_order" or value}

    def to_stored(self) -> Stored:
        """Returns the step as a pin holds it."""
        graph = stored.make_graph({"kind": stored.SPLIT})
        return Stored(graph, stored.pack(graph, [], self.fields()), Facts(0)).joined()


def sides(fraction: float, seed: int, depth: int, by_order: bool) -> tuple[Split, Split]:
    """Returns the train side and the test side."""
    train = Split(fraction, 0 if by_order else seed, depth, False, by_order)
    return train, dataclasses.replace(train, is_test=True)


def from_stored(step: Stored) -> Split | None:
    """Returns the split that a pinned step holds, or None for another kind of step."""
    if stored.open_graph(step.graph)[0]["kind"] != stored.SPLIT:
        return None
    fields, _ = stored.unpack(step.graph, step.data)
    with parsing("a pinned split"):
        fraction, seed = checked_arguments(fields["fraction"], fields["seed"], "examples")
        return Split(fraction, seed, int(fields["depth"]), bool(fields["is_test"]), bool(fields.get("by_order")))


def size_after(sides: Sequence[Split], count: int) -> int:
    """Returns how many of `count` examples remain after all the splits."""
    return functools.reduce(lambda size, side: side.size(size), sides, count)


def counts(entries: Iterable[Entry], sides: Sequence[Split], count_by_reading: Callable[[str], int]) -> dict[str, int]:
    """Returns each client's cardinality after the splits."""
    found = {}
    for client_id, _, facts in entries:
        if sides and facts.cardinality < 0:
            found[client_id] = count_by_reading(client_id)
        else:
            found[client_id] = size_after(sides, facts.cardinality)
    return found


def checked_arguments(test_fraction: float, seed: int, by: str) -> tuple[float, int]:
    """Checks the arguments of `split`, and returns the fraction and the seed."""
    if by not in ("examples", "order", "clients"):
        kind = ValueError if isinstance(by, str) else TypeError
        raise kind(f"by must be 'examples', 'order' or 'clients', not {by!r}.")
    return arguments.share(test_fraction, "test_fraction"), arguments.integer(seed, "seed")
