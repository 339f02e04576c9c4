"""A real Dask cluster, and Beam's local runner with worker processes."""

import contextlib
import io
import random

import apache_beam
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms import window

import dataset_serialization as ds
from dataset_serialization import arrays
from examples import cluster_demo
from tests import pages
from tests.cluster import support
from tests.docs import test_examples_in_docstrings as docstrings
from tests.store.support import contents

INT = tf.TensorSpec([], tf.int64)


class ExampleTest(support.ClusterTestCase):
    def test_both_engines_build_the_same_clients_and_training_learns(self):
        options, by_beam = self.reach["storage_options"], self.url + "-beam"
        cluster_demo.build_with_dask(self.url, 300, options, support.dask_cluster())
        cluster_demo.build_with_beam(by_beam, 300, options)
        found = [
            {name: repr(sorted(rows[:].items())) for name, rows in arrays.open_store(url, **self.reach).items()}
            for url in (self.url, by_beam)
        ]
        self.assertLen(found[0], 300)
        self.assertEqual(*found)
        with contextlib.redirect_stdout(io.StringIO()):
            weights = cluster_demo.train(ds.ClientStore(by_beam, **self.reach), rounds=5)
        np.testing.assert_allclose(weights, np.linspace(-1, 1, 8), atol=0.35)

    def test_example_in_the_docs(self):
        script = pages.write_script("docs/guides/cluster.md", self.folder, marked="make test-cluster")
        with contextlib.chdir(self.folder):
            exec(script.read_text(), {})

    def test_example_in_the_docstring(self):
        self.assertEqual(docstrings.failures_of(ds.beam.WriteClients.__doc__, self.folder), "")


class BeamTest(support.ClusterTestCase):
    def write(self, pairs, spec=INT, before=lambda pairs: pairs, **options):
        with apache_beam.Pipeline(options=PipelineOptions([], runner="FnApiRunner")) as pipeline:
            pairs = before(pipeline | apache_beam.Create(pairs, reshuffle=False))
            _ = pairs | ds.beam.WriteClients(self.url, spec, **options, **self.reach)

    @parameterized.parameters(None, "t", (lambda element: (element["t"], 0),))
    def test_order_does_not_follow_the_input(self, order_by):
        pairs = [(name, {"t": np.int64(n % 3), "a": [n] * n}) for n in range(9) for name in ("x", "é\0", "")]
        spec, runs = {"t": INT, "a": tf.TensorSpec([None], tf.int64)}, []
        for seed in range(2):
            self.write(random.Random(seed).sample(pairs, len(pairs)), spec, order_by=order_by, overwrite=True)
            runs.append(contents(ds.ClientStore(self.url, **self.reach)))
        self.assertEqual(*runs)
        order = [0, 3, 6, 1, 4, 7, 2, 5, 8] if order_by else range(9)
        self.assertEqual(runs[0], {name: [{"t": n % 3, "a": [n] * n} for n in order] for name, _ in pairs})
        self.assertLen(self.names(), 3)

    def test_client_in_several_windows_is_one_client(self):
        def in_windows(pairs):
            stamped = pairs | apache_beam.Map(lambda pair: window.TimestampedValue(pair, pair[1]))
            return stamped | apache_beam.WindowInto(window.FixedWindows(1))

        self.write([("a", 1), ("a", 5)], before=in_windows)
        self.assertEqual(self.rows(), {"a": [1, 5]})

    def test_no_pairs_and_a_store_that_exists(self):
        self.write([])
        self.assertEqual(self.rows(), {})
        self.assertRaisesRegex(FileExistsError, "overwrite=True", self.write, [("a", 1)])

    @parameterized.parameters(
        (("a", 1.5), None, "Client 'a'.*int64"),
        ((1, 1), None, "must be a str"),
        ("ab", None, "pairs"),
        (("a", 1), "time", "no such field"),
        (("a", 1), lambda element: float("nan"), "cannot be sorted"),
    )
    def test_bad_pair_leaves_no_store(self, pair, order_by, pattern):
        self.assertRaisesRegex(Exception, pattern, self.write, [pair], order_by=order_by)
        self.assertEmpty(self.names())
