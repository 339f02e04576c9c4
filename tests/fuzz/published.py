"""A published store's root, index and receipts as functions of bytes. Checksums are made to fit, to get past them."""

import contextlib
import functools
import pathlib
import tempfile
import zlib
from unittest import mock

import dataset_serialization as ds
from dataset_serialization._io import urls
from dataset_serialization._store.core import stored
from dataset_serialization._store.published import commit, folder, records, shards
from dataset_serialization._store.published.index import Index
from dataset_serialization._store.published.records import PinRecords
from dataset_serialization._store.published.store import PublishedStore

IDS = ["", "a", "ab", "b", "c", "é", "z"]
_SCRATCH = pathlib.Path(tempfile.gettempdir(), "no such folder")


class _Index:
    """Answers the reads of a store's index with the parts that it was written from, or with a changed one."""

    def __init__(self):
        graph = stored.make_graph({"kind": stored.SPLIT})
        with tempfile.TemporaryDirectory() as path, mock.patch(f"{Index.__module__}._MOST_IDS", 2):
            place = folder.Folder(urls.Endpoint(path))
            writer = shards.ShardWriter(place, None)
            for name in IDS:
                writer.add(name, stored.Stored(graph, name.encode() * 3, stored.Facts(1)))
            [receipt] = writer.flush()
            with contextlib.closing(commit.Commit(place)) as job:
                job.add(receipt)
                pin = PinRecords(receipt.clients[:2], [receipt.clients[2][1]], 5)
                job.finish(b"", [("run", 1, pin)])
            self.files = {file.name: file.read_bytes() for file in pathlib.Path(path).iterdir()}
        self.receipt, self.parts = zlib.decompress(receipt.encode()), []
        rest = next(data for name, data in self.files.items() if name.startswith("index"))
        whole = len(rest)
        while rest:
            inflater = zlib.decompressobj()
            self.parts.append((whole - len(rest), inflater.decompress(rest)))
            rest = inflater.unused_data

    def open(self, version, start=None, part=None):
        def read_range(name, first, stop):
            if name not in self.files:
                raise FileNotFoundError(name)
            return self.files[name][first:stop]

        def read_index(store, extents):
            sound = read_sound(store, extents)
            pairs = zip(extents, sound, strict=True)
            return [zlib.compress(part) if extent.start == start else data for extent, data in pairs]

        read_sound = PublishedStore._read_index
        kind = type("Changed", (PublishedStore,), {"_read_index": read_index})
        store = kind(urls.Endpoint(str(_SCRATCH)), version)
        store.folder._range, store.folder.root_bytes = read_range, lambda: version
        store.folder.size_of = lambda name: len(read_range(name, 0, None))
        return store


INDEX = _Index()


def _read_all(open_store):
    """If the clients can be listed, then every way to reach them agrees."""
    try:
        store = open_store()
    except ds.SerializationError:
        return

    def clients():
        entries = list(store.scan())
        ids = [entry.client_id for entry in entries]
        assert ids == sorted(set(ids)) == store.ids_at(range(store.count())) and store.find(ids) == entries
        store.fetch(entries)

    def rounds():
        for run in store.runs():
            for number in store.rounds(run):
                store.fetch(store.pinned(run, number).clients)

    def first_and_last():
        store.ids_at([0, store.count() - 1] if store.count() else [])

    for call in clients, rounds, first_and_last, functools.partial(store.find, IDS), store.check_structure:
        with contextlib.suppress(ds.SerializationError):
            call()


def index(data):
    """The first line is the number of the page or the document that the rest replaces."""
    number, _, part = data.partition(b"\n")
    start, _ = INDEX.parts[int(number) % len(INDEX.parts) if number.isdigit() and len(number) < 4 else 0]
    _read_all(lambda: INDEX.open(INDEX.files[folder.ROOT], start, part))


def root_or_receipt(data):
    _read_all(lambda: INDEX.open(records.signed(data)))
    with contextlib.suppress(ds.SerializationError):
        shards.Receipt.decode(zlib.compress(data))


INDEX_SEEDS = [b"%d\n%s" % (number, part) for number, (_, part) in enumerate(INDEX.parts)]
ROOT_SEEDS = [INDEX.files[folder.ROOT].partition(b"\n")[0], INDEX.receipt]
