"""What the tests of published stores share: a file system that counts and fails, and small stores."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from unittest import mock

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

import dataset_serialization as ds
from dataset_serialization import arrays
from dataset_serialization._io import urls
from tests.store import support


@dataclasses.dataclass
class Traffic:
    """Attributes: before: is called with the name of each operation and its path. after: may change what was read."""

    before: Callable[[str, str], None] = lambda operation, path: None
    after: Callable[[bytes], bytes] = lambda data: data
    reads: list[int] = dataclasses.field(default_factory=list)
    options: list[dict] = dataclasses.field(default_factory=list)


class Watched(LocalFileSystem):
    """The local disk, as `watched://`."""

    protocol = "watched"
    cachable = False
    traffic = Traffic()

    def __init__(self, **options):
        super().__init__()
        self.traffic.options.append(options)

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + str(path).removeprefix("watched://").partition("/")[2].rstrip("/")

    def _open(self, path, mode="rb", **keywords):
        self.traffic.before(f"open {mode}", path)
        return _WatchedFile(super()._open(path, mode), path, self.traffic)

    def mv(self, path1, path2, **keywords):
        self.traffic.before("mv", path2)
        super().mv(path1, path2)

    def rm_file(self, path):
        self.traffic.before("rm", path)
        super().rm_file(path)


class _WatchedFile:
    def __init__(self, file, path, traffic):
        self._file, self._path, self._traffic = file, path, traffic

    def read(self, size=-1):
        self._traffic.before("read", self._path)
        data = self._traffic.after(self._file.read(size))
        self._traffic.reads.append(len(data))
        return data

    def write(self, data):
        self._file.write(data[: len(data) // 2])
        self._traffic.before("write", self._path)
        self._file.write(data[len(data) // 2 :])

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._file.close()


fsspec.register_implementation("watched", Watched, clobber=True)


@contextlib.contextmanager
def watching(**faults):
    earlier, Watched.traffic = Watched.traffic, Traffic(**faults)
    try:
        yield Watched.traffic
    finally:
        Watched.traffic = earlier


def rows_of(url, **options):
    with arrays.open_store(url, **options) as clients:
        return {client_id: rows[:].tolist() for client_id, rows in clients.items()}


def kinds_in(folder):
    return {name.partition("-")[0] for name in os.listdir(folder)}


class PublishedTestCase(support.StoreTestCase):
    """Attributes: place: a local folder that does not exist yet. url: the same through `Watched`."""

    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(urls, "RETRY_SECONDS", (0,) * len(urls.RETRY_SECONDS)))
        self.place = self.folder / "published"
        self.url = f"watched://{self.place}"

    def numbered(self, count, offset=0, width=1):
        """Returns a store whose client `n` has two rows of `n + offset`."""
        store = self.enter_context(ds.ClientStore(self.folder / f"{count}-{offset}.store", "w"))
        keys = np.repeat(np.arange(count), 2)
        values = np.repeat(keys[:, None] + offset, width, axis=1)
        store.add_partitioned({"key": keys, "value": values}, "key", drop_key=True)
        return store

    def values_at(self, url):
        with arrays.open_store(url) as clients:
            return {client_id: int(rows[0]["value"][0]) for client_id, rows in clients.items()}
