"""Decides which of a client's examples are on each side of `split(by="examples")`."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Sequence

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
    """

    fraction: float
    seed: int
    depth: int
    is_test: bool

    def keeps(self, client_id: str, count: int) -> np.ndarray:
        """Returns, for each of the client's examples, whether it is on this side."""
        is_test = np.zeros(count, bool)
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

    def to_stored(self) -> Stored:
        """Returns the step as a pin holds it."""
        graph = stored.make_graph({"kind": stored.SPLIT})
        return Stored(graph, stored.pack(graph, [], dataclasses.asdict(self)), Facts(0)).joined()


def sides(fraction: float, seed: int, depth: int) -> tuple[Split, Split]:
    """Returns the train side and the test side."""
    return Split(fraction, seed, depth, False), Split(fraction, seed, depth, True)


def from_stored(step: Stored) -> Split | None:
    """Returns the split that a pinned step holds, or None for another kind of step."""
    if stored.open_graph(step.graph)[0]["kind"] != stored.SPLIT:
        return None
    fields, _ = stored.unpack(step.graph, step.data)
    with parsing("a pinned split"):
        fraction, seed = checked_arguments(fields["fraction"], fields["seed"], "examples")
        return Split(fraction, seed, int(fields["depth"]), bool(fields["is_test"]))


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
    if by not in ("examples", "clients"):
        raise (ValueError if isinstance(by, str) else TypeError)(f"by must be 'examples' or 'clients', not {by!r}.")
    if isinstance(test_fraction, bool) or not isinstance(test_fraction, numbers.Real):
        raise TypeError(f"test_fraction must be a number, not {test_fraction!r:.100}.")
    if not 0 <= float(test_fraction) <= 1:
        raise ValueError(f"test_fraction must be from 0 to 1, not {test_fraction}.")
    return float(test_fraction), arguments.integer(seed, "seed")
