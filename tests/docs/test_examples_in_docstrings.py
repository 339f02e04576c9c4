"""Every `>>>` example in the docstring of a public name runs, and prints what it says.

Each docstring runs alone, in an empty working folder, with only `tf`, `np` and `ds` defined.
"""

import contextlib
import doctest
import inspect
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import _pickled_datasets
from tests import support
from tests.releases.public_names import public_things

PUBLIC = dict(public_things())
WITH_EXAMPLES = {name for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")}
NEEDS_TFF = ("federated.as_client_data", "federated.save_client_data")  # tff/test_tff.py runs these.


def failures_of(docstring, folder):
    """Runs the examples of a docstring in `folder`, and returns doctest's report of those that failed."""
    examples = doctest.DocTestParser().get_doctest(docstring, {"tf": tf, "np": np, "ds": ds}, "example", None, 0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    with contextlib.chdir(folder):
        runner.run(examples, out=report.append)
    return "".join(report)


class ExamplesTest(support.TestCase):
    def setUp(self):
        """Undoes, after each test, what an example changes for the whole process."""
        super().setUp()
        self.enter_context(mock.patch.dict(ds.type_specs._registered, clear=True))
        for name in ("_own_options", "_senders_options"):
            self.enter_context(mock.patch.object(_pickled_datasets, name, getattr(_pickled_datasets, name)))

    @parameterized.named_parameters((name, name) for name in sorted(WITH_EXAMPLES.difference(NEEDS_TFF)))
    def test_example_of(self, name):
        report = failures_of(PUBLIC[name].__doc__, self.folder())
        self.assertFalse(report, f"\n{report}")

    def test_every_public_function_has_one(self):
        """A method may rely on the example of its class."""
        functions = {name for name, value in PUBLIC.items() if inspect.isfunction(value)}
        outside_classes = {name for name in functions if name.rpartition(".")[0] not in PUBLIC}
        self.assertContainsSubset({"serialize_dataset", "sparse.any_sparse"}, outside_classes)
        self.assertEmpty(outside_classes - WITH_EXAMPLES)

    def test_a_wrong_example_fails(self):
        self.assertIn("Got:\n    2", failures_of(">>> int(tf.add(1, 1))\n3", self.folder()))


if __name__ == "__main__":
    absltest.main()
