"""Comparing datasets, editing blobs, and one other process for all tests to share."""

import concurrent.futures
import dataclasses
import functools
import importlib
import io
import itertools
import json
import multiprocessing
import os
import pathlib
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Mapping
from unittest import mock

import hypothesis
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import dataset_serialization as ds
from dataset_serialization._graph.ir import passes
from dataset_serialization._tensorflow import protos
from tests import quick_autograph

D = tf.data.Dataset
INT = tf.TensorSpec([], tf.int64)
ROOT = pathlib.Path(__file__).parent.parent
TESTDATA = ROOT / "testdata"
MOST_COMPARED = 150


def validate_after(name, pipeline):
    try:
        passes.validate(pipeline)
    except ValueError as error:
        raise AssertionError(f"The pass {name} left a faulty pipeline. {error}\n{pipeline}") from error


passes.observers.append(validate_after)
quick_autograph.install()


def without_validation():
    """Returns a context in which passes may leave a faulty pipeline, for a blob that holds one on purpose."""
    return mock.patch.object(passes, "observers", [])


def seeded(examples):
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def exact(value):
    """Returns an element or a spec as builtins, with the name of each container and the bytes of each tensor."""
    kind = type(value).__name__
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, tf.data.DatasetSpec):
        return kind, exact(value.element_spec)
    if isinstance(value, tf.TypeSpec):
        return repr(value)
    if isinstance(value, tf.Tensor):
        flat = tf.reshape(value, [-1]).numpy()
        return value.dtype.name, value.shape.as_list(), flat.tolist() if value.dtype == tf.string else flat.tobytes()
    if isinstance(value, tf.data.Dataset):
        return "Dataset", exact_pass(value)
    if isinstance(value, tf.experimental.Optional):
        return "Optional", exact(value.get_value()) if value.has_value() else None
    if isinstance(value, tf.TensorArray):
        return "TensorArray", exact(value.stack())
    if isinstance(value, Mapping):
        return kind, [(repr(key), exact(child)) for key, child in value.items()]
    if isinstance(value, (tuple, list)):
        return kind, getattr(value, "_fields", None), [exact(child) for child in value]
    if dataclasses.is_dataclass(value):
        return kind, [exact(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return kind, [exact(leaf) for leaf in tf.nest.flatten(value, expand_composites=True)]


def exact_pass(dataset):
    return [exact(element) for element in itertools.islice(dataset, MOST_COMPARED)]


def observe(dataset):
    return {
        "passes": [exact_pass(dataset), exact_pass(dataset)],
        "element_spec": exact(dataset.element_spec),
        "cardinality": int(dataset.cardinality()),
        "options": dataset.options()._to_proto().SerializeToString(),
    }


def observe_blob(blob, **options):
    return observe(ds.deserialize_dataset(blob, **options))


def plain(value):
    """Returns an element as Python values in its own containers, to compare with literals. `exact` is stricter."""

    def convert(leaf):
        if isinstance(leaf, tf.RaggedTensor):
            return leaf.to_list()
        if isinstance(leaf, tf.SparseTensor):
            return tf.sparse.to_dense(leaf).numpy().tolist()
        value = leaf.numpy() if tf.is_tensor(leaf) else leaf
        return value if value is None or isinstance(value, bytes) else np.asarray(value).tolist()

    return tf.nest.map_structure(convert, value)


def values(dataset):
    return [plain(element) for element in dataset]


def generated(items, spec=INT):
    return D.from_generator(items if callable(items) else lambda: iter(items), output_signature=spec)


def write(dataset, **options):
    """Serializes, with no warning for a recording."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ds.RecordedStageWarning)
        return ds.serialize_dataset(dataset, **options)


def round_trip(dataset, allow=("read_files",), **options):
    return ds.deserialize_dataset(write(dataset, **options), allow=allow)


def load_with_plain_tensorflow(blob, folder):
    zipfile.ZipFile(io.BytesIO(blob)).extractall(folder)
    return tf.saved_model.load(str(folder)).dataset_fn()


@functools.cache
def _other_process():
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def elsewhere(function, *arguments, **keywords):
    """Calls a function in the other process."""
    return _other_process().submit(function, *arguments, **keywords).result(timeout=240)


def dask_cluster(folder):
    """One worker process. Everything listens on loopback only."""
    return importlib.import_module("distributed").LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",  # Dask 2024.8 would put it on every interface.
        scheduler_kwargs={"dashboard": False},
        local_directory=str(folder / "dask"),
    )


def python(*arguments, **keywords):
    """Runs a fresh interpreter that finds the package."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, sys.path)])}
    environment.pop("TF_ENABLE_ONEDNN_OPTS", None)  # Only `make test` sets it, and this process stands for a user's.
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300, **keywords)


def members_of(blob):
    with zipfile.ZipFile(io.BytesIO(blob)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zip_of(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def with_manifest(blob, **changes):
    members = members_of(blob)
    return zip_of({**members, "manifest.json": json.dumps({**json.loads(members["manifest.json"]), **changes})})


def functions_of(blob):
    model = protos.SavedModel.FromString(members_of(blob)["saved_model.pb"])
    return model, model.meta_graphs[0].graph_def.library.function


def with_nodes(blob, op, change):
    """Returns the blob after `change(node)` for each node of that op, with the checksums repaired."""
    model, functions = functions_of(blob)
    nodes = [node for function in functions for node in function.node_def if node.op == op]
    assert nodes, f"no {op} in the blob"
    for node in nodes:
        change(node)
    return zip_of({**members_of(blob), "saved_model.pb": model.SerializeToString()})


def graph_of(dataset):
    variant = tf.data.experimental.to_variant(dataset)
    return tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1).numpy()


def opaque(dataset):
    """The same dataset, with nothing left of its stages' Python objects."""
    return tf.data.experimental.from_variant(tf.data.experimental.to_variant(dataset), dataset.element_spec)


class TestCase(parameterized.TestCase):
    def folder(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        return pathlib.Path(folder.name)

    def assert_same(self, sent, received):
        """Takes what `observe` returns. Learning a cardinality that was unknown is no difference."""
        if sent["cardinality"] == tf.data.UNKNOWN_CARDINALITY:
            received = {**received, "cardinality": sent["cardinality"]}
        for key in sent:
            self.assertEqual(sent[key], received[key], key)

    def assert_arrives(self, dataset, **options):
        restored = round_trip(dataset, **options)
        self.assert_same(observe(dataset), observe(restored))
        return restored
