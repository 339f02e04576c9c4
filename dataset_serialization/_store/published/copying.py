"""Publishes a store that exists."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from dataset_serialization._io import urls
from dataset_serialization._progress import progress
from dataset_serialization._store.core import arguments
from dataset_serialization._store.core.source import ClientSource, Entry, Pin
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.published import commit as commits
from dataset_serialization._store.published.commit import Commit
from dataset_serialization._store.published.pins import PinRecords
from dataset_serialization._store.published.shards import Receipt, ShardWriter

Rewrite = Callable[[Stored], Stored]


def publish(source: ClientSource, location: urls.Location, overwrite: bool, rewrite: Rewrite) -> None:
    """Copies one state of `source`. Each client passes through `rewrite`, which must notice a damaged one."""
    folder, _ = commits.prepare(location, overwrite, "Pass overwrite=True to replace it")

    def copy() -> None:
        spec = source.spec_document()
        with (
            contextlib.closing(Commit(folder, spec)) as commit,
            contextlib.closing(ShardWriter(folder, spec)) as writer,
        ):
            with progress("Publishing clients", source.count()) as advance:
                for entry, client in source.fetch_each(source.scan()):
                    with arguments.naming(entry.client_id):
                        filled = writer.add(entry.client_id, rewrite(client))
                    for receipt in filled:
                        commit.add(receipt)
                    advance(1)
            for receipt in writer.flush():
                commit.add(receipt)
            rounds = _rounds(source, commit, _write_pinned(source, commit, writer, rewrite))
            commit.finish(source.metadata_bytes(), rounds)

    with commits.noticing_rivals(folder):
        source.consistently(copy)


def _pins(source: ClientSource) -> Iterator[tuple[str, int, Pin]]:
    return ((run, number, source.pinned(run, number)) for run in source.runs() for number in source.rounds(run))


def _earlier(source: ClientSource, pin: Pin) -> list[Entry]:
    """Returns the clients that have changed or gone since they were pinned."""
    present = set(source.find([entry.client_id for entry in pin.clients]))
    return [entry for entry in pin.clients if entry not in present]


def _write_pinned(source: ClientSource, commit: Commit, writer: ShardWriter, rewrite: Rewrite) -> dict[Any, bytes]:
    """Writes what only rounds use, each thing once. Returns the record for each earlier client's key, and each step."""
    numbers: dict[Any, int] = {}  # They stand in for ids.
    receipts: list[Receipt] = []
    for _, _, pin in _pins(source):
        for step in (step.joined() for step in pin.steps):
            if step not in numbers:
                receipts += writer.add(str(numbers.setdefault(step, len(numbers))), step)
        earlier = {entry.key: entry for entry in _earlier(source, pin) if entry.key not in numbers}
        for entry, client in source.fetch_each(earlier.values()):
            with arguments.naming(entry.client_id):
                receipts += writer.add(str(numbers.setdefault(entry.key, len(numbers))), rewrite(client))
    receipts += writer.flush()
    commit.shard_sizes.update((receipt.shard, receipt.size) for receipt in receipts)
    return dict(zip(numbers, (record for receipt in receipts for _, record in receipt.clients), strict=True))


def _rounds(source: ClientSource, commit: Commit, written: dict[Any, bytes]) -> commits.Rounds:
    for run, number, pin in _pins(source):
        keys = {arguments.encode(entry.client_id): entry.key for entry in pin.clients}
        clients = [(name, written.get(key) or commit.ledger.record_of(name)) for name, key in keys.items()]
        yield run, number, PinRecords(clients, [written[step.joined()] for step in pin.steps], pin.seed)
