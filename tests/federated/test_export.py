"""The copy of a store that TensorFlow reads by a symbolic id. None of it needs TFF."""

import os
import tempfile
from unittest import mock

import tensorflow as tf
from absl.testing import absltest

from dataset_serialization import CorruptDataError, NotAllowedError, SerializationError
from dataset_serialization._federated import export
from tests.store.support import AWKWARD_IDS, StoreTestCase, flip_a_bit, noise, numbers
from tests.support import values

D = tf.data.Dataset


def exported(view):
    return export.export(view._clients, view._loader)


class ExportTest(StoreTestCase):
    def pooled(self, store, ids):
        path = exported(store)
        return values(
            D.from_tensor_slices(ids).flat_map(lambda each: export.dataset_for(path, each, store.element_spec))
        )

    def test_any_id_finds_its_own_client(self):
        store = self.open()
        store.update({client_id: numbers(index) for index, client_id in enumerate(AWKWARD_IDS)})
        self.assertEqual(self.pooled(store, AWKWARD_IDS), list(range(len(AWKWARD_IDS))))
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "no client with this id.*OR"):
            self.pooled(store, ["' OR 1 = 1; --"])

    def test_clients_keep_their_own_functions(self):
        store = self.open()
        store.update({str(factor): D.range(1, 3).map(lambda x, factor=factor: x * factor) for factor in (7, 1000)})
        self.assertEqual(self.pooled(store, ["7", "1000", "7"]), [7, 14, 1000, 2000, 7, 14])

    def test_a_client_of_several_chunks(self):
        store = self.open()
        store["a"] = store["twin"] = noise(0, 2**20)
        self.assertEqual(self.pooled(store, ["twin"]), values(noise(0, 2**20)))

    def test_an_export_is_shared_until_the_store_changes(self):
        store = self.open()
        store["a"] = numbers(1)
        first = exported(store)
        self.assertEqual(exported(store), first)
        store["a"] = numbers(2)
        self.assertEqual(self.pooled(store, ["a"]), [2])
        self.assertEqual(values(export.dataset_for(first, "a", store.element_spec)), [1])

    def check_refused(self, error, allow=()):
        store, scratch = self.open("r", allow=allow), self.enter_context(tempfile.TemporaryDirectory())
        with mock.patch.object(tempfile, "tempdir", scratch):
            self.assertRaisesRegex(error, "'odd' cannot be exported", exported, store)
        self.assertEmpty(os.listdir(scratch))

    def test_a_damaged_client_is_named(self):
        self.fill({"fine": noise(0), "odd": noise(1)})
        flip_a_bit(self.path, "odd")
        self.check_refused(CorruptDataError)

    def test_a_client_that_fails_the_audit_is_named(self):
        self.fill({"odd": tf.data.TextLineDataset(__file__)})
        self.check_refused(NotAllowedError)

    def test_a_client_with_embedded_files_is_named(self):
        self.fill({"odd": tf.data.TextLineDataset(__file__)}, embed_files=True)
        self.check_refused(SerializationError, ["read_files"])


if __name__ == "__main__":
    absltest.main()
