"""Defines the one interface through which clients' bytes are read, wherever they are kept."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from dataset_serialization._store.core import arguments
from dataset_serialization._store.core.stored import Facts, Stored

T = TypeVar("T")


class Entry(NamedTuple):
    """One version of a client, without its bytes.

    Attributes:
        key: what the source finds the bytes by. Entries with equal keys have equal bytes.
    """

    client_id: str
    key: Any
    facts: Facts


@dataclasses.dataclass(frozen=True)
class Pin:
    """A pinned round.

    Attributes:
        clients: in the order in which they were pinned.
        steps: the stored splits and preprocessing that each client passes through.
        seed: that of `cohort`, or None for clients that are loaded with no seed.
    """

    clients: Sequence[Entry]
    steps: Sequence[Stored] = ()
    seed: int | None = None


class ClientSource(abc.ABC):
    """Reads the clients, rounds and notes of a store. Each call sees one state of it, and any thread may call.

    Attributes:
        location: the path or URL, as messages show it.
    """

    location: str

    @abc.abstractmethod
    def count(self) -> int:
        """Returns the number of clients."""

    @abc.abstractmethod
    def scan(self) -> Iterable[Entry]:
        """Returns every client as it is now, in the order of the ids. Each pass over the result gives the same."""

    @abc.abstractmethod
    def find(self, client_ids: Sequence[str]) -> list[Entry]:
        """Returns those of the clients that exist, in the given order."""

    @abc.abstractmethod
    def ids_at(self, positions: Sequence[int]) -> list[str]:
        """Returns the ids at those positions of the sorted ids."""

    @abc.abstractmethod
    def fetch(self, entries: Sequence[Entry]) -> list[Stored]:
        """Returns the bytes of those very versions. Whoever decodes them checks their checksums.

        Raises:
            RuntimeError: a client has changed since, and its earlier bytes are gone.
        """

    @abc.abstractmethod
    def spec_document(self) -> Any:
        """Returns the JSON of the element spec that the clients share. A store that holds no data has None."""

    @abc.abstractmethod
    def metadata_bytes(self) -> bytes:
        """Returns what `stored.pack_metadata` wrote, or no bytes."""

    @abc.abstractmethod
    def runs(self) -> list[str]:
        """Returns the names of the runs that have a pinned round, in order."""

    @abc.abstractmethod
    def rounds(self, run: str) -> list[int]:
        """Returns the numbers of the run's pinned rounds, in order."""

    @abc.abstractmethod
    def pinned(self, run: str, round_number: int) -> Pin:
        """Returns a pinned round, or raises `arguments.not_pinned` if there is none."""

    @abc.abstractmethod
    def storage_facts(self) -> dict[str, int]:
        """Returns the `format_version`, the `size` in bytes, and how much of that is `unused`."""

    @abc.abstractmethod
    def check_structure(self) -> None:
        """Raises `CorruptDataError` for damage that reading every client and every round would not show."""

    @abc.abstractmethod
    def state(self) -> dict[str, Any]:
        """Returns the plain values that a pickle holds, and that `opening.reopen` takes."""

    @abc.abstractmethod
    def check_open(self) -> None:
        """Raises `ValueError` after `close`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Releases the files and connections. Any later read raises `ValueError`."""

    def consistently(self, work: Callable[[], T]) -> T:
        """Calls `work`, all of whose reads in this thread see one state. A source that can change overrides this."""
        return work()

    def ids_version(self) -> tuple[Any, int]:
        """Returns a mark that each deletion changes, and the number of clients. A changing source overrides this."""
        return None, self.count()

    def groups(self, entries: Iterable[Entry]) -> Iterator[list[Entry]]:
        """Yields the entries in groups that are best fetched at once, and that fit in memory."""
        return ([entry] for entry in entries)

    def fetch_each(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Stored]]:
        """Yields each entry with its bytes. It fetches a group at a time, so any number fits in memory."""
        for group in self.groups(entries):
            yield from zip(group, self.fetch(group), strict=True)

    def read_each(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Stored]]:
        """Yields each entry with the client's present bytes. A source that never changes can fetch ahead."""
        return ((entry, self.read(entry.client_id)) for entry in entries)

    def require(self, client_ids: Sequence[str]) -> list[Entry]:
        """Returns the clients in the given order, or raises `KeyError` for the first that is missing."""
        entries = self.find(client_ids)
        if len(entries) != len(client_ids):
            found = {entry.client_id for entry in entries}
            raise KeyError(next(client_id for client_id in client_ids if client_id not in found))
        return entries

    def pins(self) -> Iterator[tuple[str, int, Pin]]:
        """Yields every pinned round, after its run and its number."""
        return ((run, number, self.pinned(run, number)) for run in self.runs() for number in self.rounds(run))

    def earlier_versions(self, pin: Pin) -> list[Entry]:
        """Returns the round's clients that have been replaced or deleted since it was pinned."""
        present = set(self.find([entry.client_id for entry in pin.clients]))
        return [entry for entry in pin.clients if entry not in present]

    def read(self, client_id: str) -> Stored:
        """Returns a client's present bytes, or raises `KeyError`."""
        return self.consistently(lambda: self.fetch(self.require([arguments.client_id(client_id)]))[0])
