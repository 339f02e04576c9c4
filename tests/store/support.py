"""What the store's tests share."""

import contextlib
import hashlib
import os
import pathlib
import sqlite3
import tempfile

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from dataset_serialization import ClientStore
from tests.support import values

AWKWARD_IDS = [
    "",
    "O'Brien",
    '"; DROP TABLE clients; --',
    "007",
    "7",
    "7.0",
    "a\0b",
    "a\0",
    "a",
    "A",
    "../x",
    "日本",
    "%_",
]


def numbers(*values):
    return tf.data.Dataset.from_tensor_slices(np.array(values, np.int64))


def noise(seed, size=2**17):
    """A client of about 8 * `size` bytes that nothing compresses."""
    return tf.data.Dataset.from_tensor_slices(np.random.RandomState(seed).randint(2**62, size=(4, size // 4)))


def contents(mapping):
    return {client_id: values(dataset) for client_id, dataset in mapping.items()}


def documented_sample(ids, size, round_number, seed):
    """The method as docs/formats/seeds.md gives it."""
    ids = sorted(ids)
    for i in range(size):
        digest = hashlib.sha256(f"{seed} {round_number} {i}".encode()).digest()
        j = i + int.from_bytes(digest, "big") % (len(ids) - i)
        ids[i], ids[j] = ids[j], ids[i]
    return ids[:size]


def sql(path, statement, *parameters):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement, parameters).fetchall()


def flip_a_bit(path, client_id):
    """Damages the middle of the client's stored blob."""
    owned = "content = (SELECT content FROM clients WHERE id = ?) AND start = 0"
    [(data,)] = sql(path, f"SELECT data FROM chunks WHERE {owned}", client_id.encode())
    damaged = bytearray(data)
    damaged[len(data) // 2] ^= 1
    sql(path, f"UPDATE chunks SET data = ? WHERE {owned}", damaged, client_id.encode())


class StoreTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.path = self.folder / "clients.store"

    def open(self, mode="a", **options):
        return self.enter_context(ClientStore(self.path, mode, **options))

    def fill(self, clients, **options):
        """Writes the clients and closes the store. Returns the file's size."""
        with ClientStore(self.path, "a", **options) as store:
            store.update(clients)
        return os.path.getsize(self.path)
