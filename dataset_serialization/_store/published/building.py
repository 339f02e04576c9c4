"""Builds a published store from a function. Workers write the shards, and only their receipts come back."""

import concurrent.futures
import contextlib
import functools
import hashlib
import itertools
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from dataset_serialization._io import urls
from dataset_serialization._store.core import arguments, tasks
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.published import commit as commits
from dataset_serialization._store.published import folder as folders
from dataset_serialization._store.published import records, shards
from dataset_serialization._store.published.commit import Commit
from dataset_serialization._store.published.folder import Folder
from dataset_serialization._store.published.shards import Receipt, ShardWriter
from dataset_serialization._store.published.store import PublishedStore

# From an id and the shared spec, or None for the first client, to the client's spec and its bytes. Specs are JSON.
Encode = Callable[[str, Any], tuple[Any, Stored]]

_TASK_SECONDS = 20.0  # About what a kill loses of each worker's time.
_GROWTH = 4  # A task has at most a quarter of the clients before it, so that a small job is still shared out.
_READ_AT_ONCE = 16


class _Done(NamedTuple):
    """What a task sends back: its encoded receipts, and the time that its clients took."""

    receipts: list[bytes]
    seconds: float


def build(
    location: urls.Endpoint,
    client_ids: Iterable[str],
    encode: Encode,
    executor: concurrent.futures.Executor | None,
    resume: bool,
    max_pending: int,
    advance: Callable[[int], None],
) -> None:
    """Builds the clients that the folder lacks, and commits them together with those that it has."""
    folder, listing = commits.prepare(location, resume, "Pass resume=True to continue it, or delete it")
    base = None if folder.base is None else PublishedStore(location, folder.base)
    with commits.noticing_rivals(folder), contextlib.closing(Commit(folder, base and base.spec_document())) as commit:
        if base is not None:
            commit.shard_sizes.update(base.shard_sizes())
            commit.ledger.add(base.index.scan(), {})
        for receipt in _earlier_receipts(folder, listing):
            commit.add(receipt)
        dealer = _Dealer(folder, commit, encode, advance)
        dealer.run(tasks.not_yet_built(client_ids, commit.ledger.reserve, advance), executor, max_pending)
        if base is None:
            commit.finish()
        elif dealer.dealt or set(filter(folders.kind_of, listing)) != base.file_names():  # Or leave its readers be.
            rounds = ((run, n, base.pin_records(run, n)) for run in base.runs() for n in base.rounds(run))
            commit.finish(base.metadata_bytes(), rounds)


def _receipt_name(folder: Folder, data: bytes) -> str:
    """Returns a name that fits only this base, since a commit may remove the shards of every earlier build."""
    return folders.name_of(folders.RECEIPT, hashlib.sha256(folder.salt + data).digest()[: records.DIGEST_BYTES])


def _earlier_receipts(folder: Folder, listing: dict[str, int]) -> Iterator[Receipt]:
    """Yields the receipts of an unfinished build, but none that is damaged, has lost its shard or has another base."""
    names = commits.names_of(folders.RECEIPT, listing)
    for start in range(0, len(names), _READ_AT_ONCE):
        some = names[start : start + _READ_AT_ONCE]
        for name, data in zip(
            some, folder.at_once(lambda name: folder.exactly(name, 0, listing[name]), some), strict=True
        ):
            if _receipt_name(folder, data) == name:
                receipt = Receipt.decode(data)
                if listing.get(folders.name_of(folders.SHARD, receipt.shard)) == receipt.size:
                    yield receipt


class _Dealer:
    """Deals out the clients in tasks whose size follows from the time and the bytes that the last ones took.

    Attributes:
        dealt: the number of clients so far.
    """

    def __init__(self, folder: Folder, commit: Commit, encode: Encode, advance: Callable[[int], None]) -> None:
        self._folder, self._commit, self._encode, self._advance = folder, commit, encode, advance
        self.dealt = 0
        self._most: int | None = None  # Unknown until a task has ended.

    def run(self, client_ids: Iterator[str], executor: concurrent.futures.Executor | None, max_pending: int) -> None:
        """Builds the clients, on the executor or in this thread, and adds their receipts to the commit."""
        if executor is None:
            for task in self._tasks(client_ids):
                self._collect(task())
        else:  # The first task is waited for, since its client may set the spec.
            tasks.run_in_order(
                executor, self._tasks(client_ids), self._collect, lambda: max_pending if self._most else 1
            )

    def _tasks(self, client_ids: Iterator[str]) -> Iterator[Callable[[], _Done]]:
        """Yields a task for each next batch of ids."""
        while batch := list(itertools.islice(client_ids, max(1, min(self.dealt // _GROWTH, self._most or 1)))):
            self.dealt += len(batch)
            packed_ids = pickle.dumps(batch)  # A fraction of the list's memory, while the task waits.
            yield functools.partial(_write_clients, self._folder, packed_ids, self._encode, self._commit.element_spec)

    def _collect(self, done: _Done) -> None:
        """Takes a task's receipts, and sizes the later tasks by it."""
        clients = size = 0
        for receipt in map(Receipt.decode, done.receipts):
            self._commit.add(receipt)
            clients, size = clients + len(receipt.clients), size + receipt.size
        self._advance(clients)
        share = max(done.seconds / _TASK_SECONDS, size / shards.FULL_BYTES, clients / shards.MOST_CLIENTS)
        self._most = max(1, int(clients / share))


def _write_clients(folder: Folder, packed_ids: bytes, encode: Encode, element_spec: Any) -> _Done:
    """Builds clients and writes their shards, on a worker. A second run only adds files that the commit removes."""
    receipts, seconds = [], 0.0

    def keep(filled: list[Receipt]) -> None:
        for data in map(Receipt.encode, filled):
            folder.write(_receipt_name(folder, data), [data], len(data))  # For a driver that resumes.
            receipts.append(data)

    with contextlib.closing(ShardWriter(folder, element_spec)) as writer:
        try:
            for client_id in pickle.loads(packed_ids):
                started = time.monotonic()
                writer.element_spec, client = encode(client_id, writer.element_spec)
                with arguments.naming(client_id):
                    filled = writer.add(client_id, client)
                seconds += time.monotonic() - started
                keep(filled)
        except Exception:
            with contextlib.suppress(OSError):
                keep(writer.flush())  # The clients before the one that failed need not be built again.
            raise
        keep(writer.flush())
    return _Done(receipts, seconds)
