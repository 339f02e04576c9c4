"""Each stored form is decoded as its own type, and a template gives what building the whole pipeline gives."""

import os
from unittest import mock

import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._store.core.stored import Facts, Stored
from dataset_serialization._store.datasets import decoding, instantiation, loading
from tests import support

D = tf.data.Dataset


class RoutesTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.store = self.enter_context(ds.ClientStore(os.path.join(self.folder(), "clients.store"), "w"))

    def test_each_form_has_a_type_and_gives_the_same_dataset(self):
        self.store.update(rows=D.from_tensor_slices(tf.range(3, dtype=tf.int64)), graph=D.range(3))
        forms = {
            decoding.RowsClient: self.store._clients.read("rows"),
            decoding.GraphClient: self.store._clients.read("graph"),
            decoding.BlobClient: Stored(b"", ds.serialize_dataset(D.range(3)), Facts(3)),
        }
        for kind, form in forms.items():
            client = decoding.decode(form)
            self.assertIsInstance(client, kind)
            self.assertEqual(client.cardinality(), 3)
            self.assertEqual(client.spec_document(), self.store._clients.source.spec_document())
            self.assertEqual(support.values(loading.as_written(client, allow=None)), [0, 1, 2])

    @parameterized.named_parameters(
        ("reshuffle", lambda client: client.shuffle(client.cardinality()).repeat(2).batch(3)),
        ("one_shuffle", lambda client: client.shuffle(8, reshuffle_each_iteration=False)),
        ("random_map", lambda client: client.map(lambda x: x + tf.random.uniform([], 0, 1000, tf.int64)).repeat(2)),
    )
    def test_a_template_changes_no_value(self, fn):
        self.store.update(a=D.from_tensor_slices(tf.range(8, dtype=tf.int64)))
        view = self.store.split(0.25)[0].preprocess(fn)
        with mock.patch.object(loading.Loader, "_with_steps", side_effect=AssertionError("It used no template.")):
            cached = support.values(view.cohort(3, ["a"], seed=1)["a"])
        with mock.patch.object(instantiation, "template_call", return_value=None):
            self.assertEqual(support.values(view.cohort(3, ["a"], seed=1)["a"]), cached)


if __name__ == "__main__":
    absltest.main()
