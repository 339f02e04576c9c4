"""Wrote blob-1/ and pickle-1/, which are frozen: `python -m testdata.make_blobs`, on the oldest and newest TensorFlow.

It refuses to write a folder that exists. The expected values come from the original datasets, not from the reader.
"""

import contextlib
import json
import pathlib
import pickle
import tempfile

import tensorflow as tf

import dataset_serialization as ds
from tests import pipelines, support
from tests.values.test_type_specs import Length

D = tf.data.Dataset
COMPARED = 3
KEPT = [
    *("scalars", "tuples_in_an_ordered_dict", "unusual_keys", "keys_of_every_type", "default_dict"),
    *("attrs_and_dataclass", "batched_extension_type", "tensor_array", "optional_structure", "slices_of_datasets"),
    *("many_ragged_rows", "unseeded_split", "counter_variable_in_two_stages", "anonymous_tables", "dense_tables"),
    *("keras_preprocessing", "nested_functions_and_loops", "strict_state_policy", "generator_of_varying_shapes"),
    *("generator_of_composites", "generator_of_nothing", "python_that_makes_episodes", "labels_from_paths"),
    *("records_read_in_parallel", "saved_dataset", "keras_image_folder"),
]
BUILDERS = {name: {**pipelines.LAZY, **pipelines.RECORDED, **pipelines.EMBEDDED}[name] for name in KEPT} | {
    "large_tensors": lambda _: pipelines.large_tensors_of_every_kind(_).map(
        lambda row: {name: column[-2:] for name, column in row.items()}
    ),
    "registered_spec": lambda _: D.range(2).map(lambda x: Length(x, "km")),
}
DEFLATED = ("large_tensors", "many_ragged_rows", "keras_image_folder")


def summary(dataset):
    return {"cardinality": int(dataset.cardinality()), "first": repr(support.exact_pass(dataset)[:COMPARED])}


def write_blobs(folder):
    folder.mkdir(parents=True)
    expected = {}
    for name, build in BUILDERS.items():
        with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
            dataset = build(pathlib.Path())
            blob = support.write(dataset, embed_files=True, compression="deflate" if name in DEFLATED else None)
            expected[name] = summary(dataset)
        (folder / f"{name}.zip").write_bytes(blob)
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def write_pickles(folder):
    folder.mkdir()
    ds.enable_pickling(compression="deflate", max_recorded_elements=7)
    dataset = pipelines.attrs_and_dataclass(None)
    for protocol in (2, 5):
        (folder / f"protocol-{protocol}.pickle").write_bytes(pickle.dumps(dataset, protocol))
    (folder / "expected.json").write_text(json.dumps(summary(dataset), indent=1) + "\n")


if __name__ == "__main__":
    write_blobs(support.TESTDATA.resolve() / "blob-1" / f"tensorflow-{tf.__version__}")
    if not (support.TESTDATA / "pickle-1").exists():
        write_pickles(support.TESTDATA / "pickle-1")
