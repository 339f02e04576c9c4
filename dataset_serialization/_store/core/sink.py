"""Defines the one interface through which a whole store is written, and the one loop that copies a store."""

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dataset_serialization._progress import progress
from dataset_serialization._store.core import arguments
from dataset_serialization._store.core.source import ClientSource
from dataset_serialization._store.core.stored import Stored

Rewrite = Callable[[Stored], Stored]


class Round(NamedTuple):
    """A pinned round whose bytes are in a sink already.

    Attributes:
        clients: for each id, in the round's order, a key from `ClientSink.keep`, or None for the client as it was put.
        steps: the keys of the steps.
        seed: that of the cohort, if it has one.
    """

    run: str
    number: int
    clients: Mapping[str, Any]
    steps: Sequence[Any]
    seed: int | None


class ClientSink(abc.ABC):
    """Receives the contents of a store. Readers see none of them before `finish`."""

    @abc.abstractmethod
    def set_spec(self, document: Any) -> None:
        """Sets the JSON of the element spec that the clients share. It comes before the first client."""

    @abc.abstractmethod
    def set_metadata(self, encoded: bytes) -> None:
        """Sets the user's notes, as `stored.pack_metadata` returns them."""

    @abc.abstractmethod
    def put(self, client_id: str, client: Stored) -> None:
        """Adds a client."""

    @abc.abstractmethod
    def keep(self, form: Stored) -> Any:
        """Adds a step or an earlier version of a client, and returns the key by which a `Round` names it."""

    @abc.abstractmethod
    def finish(self, rounds: Iterable[Round]) -> None:
        """Adds the pinned rounds, one at a time. It is the last call."""


def copy(source: ClientSource, sink: ClientSink, rewrite: Rewrite, task: str) -> None:
    """Copies one state of a store: its spec, notes, clients and pinned rounds.

    Args:
        source: the store to read.
        sink: the store to write, which is empty.
        rewrite: is applied to each client, and must raise for a damaged one.
        task: the words beside the progress bar.
    """

    def copy_all() -> None:
        if (document := source.spec_document()) is not None:
            sink.set_spec(document)
        if notes := source.metadata_bytes():
            sink.set_metadata(notes)
        with progress(task, source.count()) as advance:
            for entry, client in source.fetch_each(source.scan()):
                with arguments.naming(entry.client_id):
                    sink.put(entry.client_id, rewrite(client))
                advance(1)
        # Two passes over the rounds, so that memory never holds more than one of them.
        sink.finish(_rounds(source, _keep_pinned(source, sink, rewrite)))

    source.consistently(copy_all)


def _keep_pinned(source: ClientSource, sink: ClientSink, rewrite: Rewrite) -> dict[Any, Any]:
    """Writes what only rounds use, each thing once. Returns the sink's key for each step and each source's key."""
    kept = {}
    for _, _, pin in source.pins():
        for step in map(Stored.joined, pin.steps):
            if step not in kept:
                kept[step] = sink.keep(step)
        earlier = {entry.key: entry for entry in source.earlier_versions(pin) if entry.key not in kept}
        for entry, client in source.fetch_each(earlier.values()):
            with arguments.naming(entry.client_id):
                kept[entry.key] = sink.keep(rewrite(client))
    return kept


def _rounds(source: ClientSource, kept: dict[Any, Any]) -> Iterator[Round]:
    """Yields the source's rounds with the sink's keys."""
    for run, number, pin in source.pins():
        clients = {entry.client_id: kept.get(entry.key) for entry in pin.clients}
        yield Round(run, number, clients, [kept[step.joined()] for step in pin.steps], pin.seed)
