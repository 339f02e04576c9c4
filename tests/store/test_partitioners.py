"""Who gets which example."""

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from scipy import stats

from dataset_serialization import partitioners
from dataset_serialization._store.core import sampling
from tests.store.support import StoreTestCase, contents

LABELS = np.arange(2000) % 10


def table(partitioner, labels=LABELS):
    """How many examples of each class each client gets."""
    partitioner.check_count(len(labels))
    counts = np.zeros((partitioner.num_clients, labels.max() + 1), int)
    np.add.at(counts, (partitioner.assign(labels), labels), 1)
    return counts


class StatisticsTest(parameterized.TestCase):
    def test_iid_sizes(self):
        no_labels = np.zeros(103, int)
        self.assertEqual(table(partitioners.iid(4), no_labels).ravel().tolist(), [26, 26, 26, 25])
        self.assertEqual(table(partitioners.iid(3, weights=[0.1, 0.2, 0.7]), no_labels).ravel().tolist(), [10, 21, 72])

    @parameterized.parameters(0.05, 1, 30)
    def test_shares_have_the_dirichlets_marginal(self, alpha):
        shares = sampling.dirichlet("test", alpha, 5000, 4)
        self.assertGreater(stats.kstest(shares[:, 0], stats.beta(alpha, 3 * alpha).cdf).pvalue, 0.01)

    def test_each_class_has_a_draw_of_its_own(self):
        self.assertEqual((table(partitioners.dirichlet(3, "y", 1e-300)) > 0).sum(axis=0).tolist(), [1] * 10)
        self.assertEqual(np.unique(table(partitioners.dirichlet(8, "y", 1e300))).tolist(), [25])

    def test_rounding_favours_no_client(self):
        sizes = table(partitioners.dirichlet(10, "y", 1, min_size=0), np.arange(5000)).sum(axis=1)
        self.assertGreater(stats.chisquare(sizes).pvalue, 0.01)

    def test_min_size(self):
        self.assertLess(table(partitioners.dirichlet(20, "y", 0.2, min_size=0)).sum(axis=1).min(), 30)
        self.assertGreaterEqual(table(partitioners.dirichlet(20, "y", 0.2, min_size=30)).sum(axis=1).min(), 30)

    @parameterized.parameters((5, 2), (4, 3), (100, 2), (7, 10), (10, 1))
    def test_each_client_has_that_many_classes(self, clients, classes_each):
        for labels in (LABELS, np.concatenate([LABELS[LABELS < 9], [9] * 7])):
            counts = table(partitioners.classes_per_client(clients, "y", classes_each), labels)
            self.assertEqual((counts > 0).sum(axis=1).tolist(), [classes_each] * clients)
            self.assertLessEqual(max(np.ptp(column[column > 0]) for column in counts.T), 1)

    @parameterized.parameters(
        (lambda: partitioners.iid(2001), "Lower num_clients"),
        (lambda: partitioners.iid(0), "at least 1"),
        (lambda: partitioners.iid(2, weights=[1]), "one for each"),
        (lambda: partitioners.iid(2, weights=[1, -1]), "above zero"),
        (lambda: partitioners.iid(2, weights=[1, 1e-9]), "Raise its weight"),
        (lambda: partitioners.dirichlet(10, "y", 0), "alpha must be above zero"),
        (lambda: partitioners.dirichlet(10, "y", 1, min_size=201), "Lower num_clients or min_size"),
        (lambda: partitioners.dirichlet(50, "y", 1e-4), "Raise alpha"),
        (lambda: partitioners.classes_per_client(5, "y", 11), "only 10 classes"),
        (lambda: partitioners.classes_per_client(4, "y", 2), "Raise num_clients or classes_each"),
    )
    def test_a_request_that_cannot_be_met_says_what_to_change(self, make, message):
        self.assertRaisesRegex(ValueError, message, lambda: table(make()))


class StoredTest(StoreTestCase):
    @parameterized.parameters(
        (lambda label: partitioners.iid(3, seed=1), {"0": [4, 6, 8, 9], "1": [0, 5, 10, 11], "2": [1, 2, 3, 7]}),
        (
            lambda label: partitioners.dirichlet(3, label, 0.5, seed=1),
            {"0": [4, 6, 9], "1": [0, 2, 5, 8, 11], "2": [1, 3, 7, 10]},
        ),
        (
            lambda label: partitioners.classes_per_client(3, label, 2, seed=1),
            {"0": [0, 2, 3, 11], "1": [4, 5, 8, 10], "2": [1, 6, 7, 9]},
        ),
    )
    def test_the_result_never_changes_however_the_data_is_given(self, make, expected):
        arrays = {"n": np.arange(12), "y": np.array(list("abc") * 4)}
        lazy = tf.data.Dataset.from_tensor_slices(arrays).filter(lambda example: True)
        for pooled, label in (arrays, "y"), (lazy, lambda e: e["n"] % 3), (lazy, lambda e: e["y"].numpy().decode()):
            store = self.open("w")
            store.add_partitioned(pooled, make(label))
            self.assertEqual({name: [e["n"] for e in held] for name, held in contents(store).items()}, expected)

    def test_ids_have_one_width(self):
        for count, first, last in (1, "0", "0"), (10, "0", "9"), (11, "00", "10"), (100, "00", "99"):
            store = self.open("w")
            store.add_partitioned(LABELS, partitioners.iid(count))
            self.assertEqual((min(store), max(store), sum(store.counts().values())), (first, last, len(LABELS)))

    def test_a_label_may_be_a_vector_of_one(self):
        found = []
        for labels, label in (LABELS, "y"), (LABELS[:, None], "y"), (LABELS[:, None], lambda e: e["y"] + 1):
            store = self.open("w")
            store.add_partitioned({"y": labels}, partitioners.dirichlet(3, label, 1))
            found.append(store.counts())
        self.assertEqual(found[1:], found[:-1])

    def test_a_label_must_be_a_class(self):
        for labels, error, message in (np.eye(4), TypeError, "scalar"), (np.arange(4) / 3, ValueError, "not a class"):
            with self.assertRaisesRegex(error, message):
                self.open().add_partitioned({"y": labels}, partitioners.dirichlet(2, "y", 1))


if __name__ == "__main__":
    absltest.main()
