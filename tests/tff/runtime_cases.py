"""Cases that start TFF's runtime, which listens on every interface. test_tff.py runs them in a network namespace."""

import collections
import contextlib
import runpy

import numpy as np
import psutil
import tensorflow as tf
import tensorflow_federated as tff
from absl.testing import absltest

from dataset_serialization import federated
from tests import pages
from tests.store.support import StoreTestCase, numbers
from tests.support import values

D = tf.data.Dataset
Fields = collections.OrderedDict
Point = collections.namedtuple("Point", ["y", "x"])


class RuntimeCases(StoreTestCase):
    def test_examples_in_the_docs(self):
        """They hold their own assertions."""
        with contextlib.chdir(self.folder):
            runpy.run_path(str(pages.write_script("docs/reference/tff.md", self.folder, "make test-tff")))

    def test_dataset_computation(self):
        self.fill({name: D.from_tensors(Fields(y=y, x=-y)) for name, y in {"O'Brien": 1, "日本": 2}.items()})
        computation = federated.as_client_data(self.open("r")).dataset_computation
        self.assertEqual(str(computation.type_signature), "(str -> <y=int32,x=int32>*)")
        self.assertEqual(values(computation("O'Brien")), [Fields(y=1, x=-1)])
        self.assertRaisesRegex(Exception, "no client with this id.*stranger", computation, "stranger")

    def test_a_namedtuple_with_unsorted_fields(self):
        self.fill({"a": D.from_tensors(Point(y=100, x=1))})
        data = federated.as_client_data(self.open("r"))
        self.assertEqual(values(data.dataset_computation("a")), [Fields(y=100, x=1)])
        doubled = data.preprocess(lambda client: client.map(lambda point: Point(y=point.y * 2, x=point.x)))

        @tff.tensorflow.computation(np.str_)
        def last_y(client_id):
            return doubled.dataset_computation(client_id).reduce(0, lambda _, point: point["y"])

        self.assertEqual(last_y("a"), 200)

    def test_tffs_own_wrappers_swap_no_values(self):
        self.fill({name: D.from_tensors({"at": Point(y=100, x=1)}) for name in "ab"})
        data = federated.as_client_data(self.open("r"))
        for half in data.train_test_client_split(data, 1):
            self.assertEqual(values(half.dataset_computation(half.client_ids[0])), [{"at": Fields(y=100, x=1)}])

        @tff.tensorflow.computation(tff.SequenceType(tff.types.tensorflow_to_type(data.element_type_structure)))
        def last_y(client):
            return client.reduce(0, lambda _, element: element["at"]["y"])

        self.assertEqual(last_y(data.create_tf_dataset_for_client("a")), 100)

    def test_ids_placed_at_the_clients(self):
        self.fill({"a": numbers(1, 2), "b": D.range(3).map(lambda x: x * 100), "c": D.range(3).map(lambda x: x * 7)})
        data = federated.as_client_data(self.open("r")).preprocess(lambda client: client.batch(2))

        @tff.tensorflow.computation(data.dataset_computation.type_signature.result)
        def total(batches):
            return batches.reduce(np.int64(0), lambda so_far, batch: so_far + tf.reduce_sum(batch))

        @tff.federated_computation(tff.FederatedType(np.str_, tff.CLIENTS))
        def totals(client_ids):
            return tff.federated_map(total, tff.federated_map(data.dataset_computation, client_ids))

        self.assertEqual(totals(["b", "a", "c"]), [300, 3, 21])
        self.assertEqual(total(data.create_tf_dataset_for_client("c")), 21)


def main():
    try:
        absltest.main(module=__name__)
    finally:
        for runtime in psutil.Process().children():  # TFF leaves its runtime running.
            runtime.kill()
