"""Wrote the frozen files of release 3: `python -m testdata.make_release_3`, on the oldest, then the newest TensorFlow.

The first run writes the pickles, since NumPy 1 cannot read those of NumPy 2. The second writes the rest. It refuses to
write a folder that exists.
"""

import collections
import json
import pathlib
import pickle
import random
import tempfile
import warnings
from unittest import mock

import numpy as np
import tensorflow as tf

import dataset_serialization as ds
from dataset_serialization._cli import main as command
from testdata import make_release_2, make_seeds
from tests import support
from tests.support import TESTDATA, D

SEEDS = TESTDATA / "seeds-2"
OUTSIDE_FILE, OUTSIDE_TEXT = "/tmp/no-such-file-any-more", b"a line"  # It exists only while the store is written.
COHORT, SEED = ["1", "0"], 9

# Recordings that keep their reshuffle live.
LIVE = [
    "D.range(7).shuffle(7).map(lambda x: tf.numpy_function(np.negative, [x], tf.int64)).repeat(2)",
    "D.range(7).shuffle(4, seed=1).map(lambda x: tf.py_function(tf.square, [x], tf.int64)).map(noisy)",
]
# Each is loaded under every one of the options.
FOR_WORKERS = [
    "D.range(12).map(noisy).shuffle(5).batch(2)",
    "D.range(6).shuffle(6).interleave(lambda i: D.range(i * 50, i * 50 + 3).map(noisy), 2).shuffle(4, seed=3)",
    "D.sample_from_datasets([D.range(9).map(noisy), D.range(100, 109).shuffle(6)], seed=3)",
]
OPTIONS_OF_WORKERS = [
    {"seed": 1, "epochs": 2, "shard": [1, 3], "shard_by": "source"},
    {"seed": 2, "epochs": 4, "start": 5, "shard": [1, 3], "even_shards": True},
]


def elements_of_every_kind():
    """Returns a dataset whose containers and shapes only the metadata of a Parquet file can tell."""

    def element(n):
        pair = (tf.fill([2, 3], tf.cast(n, tf.float16)), tf.as_string(n))
        composites = {"ragged": tf.ragged.range([n, 1]), "sparse": tf.sparse.from_dense(tf.range(n + 1))}
        return collections.OrderedDict(y=n, pair=pair, **composites)

    return D.range(3).map(element)


def write_pickles():
    with tempfile.TemporaryDirectory() as folder:
        make_seeds.write_pickles(pathlib.Path(folder))
    partitioners = {
        "shards": ds.partitioners.shards(2, "y", 2, seed=1),
        "from_indices": ds.partitioners.from_indices({"a": [3, 1], "b": [1]}),
        "from_counts": ds.partitioners.from_counts("y", {"a": {0: 1, 1: 3}, "b": {1: 1, 2: 2}}, seed=1),
    }
    (SEEDS / "partitioners.pickle").write_bytes(pickle.dumps(partitioners))
    expected = {name: make_seeds.contents(each) for name, each in partitioners.items()}
    (SEEDS / "partitioners.json").write_text(json.dumps(expected, indent=1) + "\n")


def write_seeded_values():
    lines = [*make_seeds.TWINS, *make_seeds.WRONG, *make_seeds.DRAWING_ONCE[:-1]]  # The last opens a device.
    with tempfile.TemporaryDirectory() as folder:
        make_seeds.write_pins("rounds", lines, pathlib.Path(folder))
    make_seeds.write_blobs("blobs", [line.replace("client", "D.range(6)") for line in lines] + LIVE, random.Random(0))
    # `write_blobs` takes its options from `choice`, and these replace its seed.
    pairs = [(line, options) for line in FOR_WORKERS for options in OPTIONS_OF_WORKERS]
    in_turn = mock.Mock(choice=mock.Mock(side_effect=[options for _, options in pairs]))
    make_seeds.write_blobs("blobs-for-workers", [line for line, _ in pairs], in_turn)


def write_stores():
    folder = TESTDATA / "store-3"
    folder.mkdir()
    pathlib.Path(OUTSIDE_FILE).write_bytes(OUTSIDE_TEXT)
    with ds.ClientStore(folder / "views.store", "w", read_from=OUTSIDE_FILE) as store:
        store.add_partitioned({"x": np.arange(12), "user": np.arange(12) % 2}, "user", drop_key=True)
        store["file"] = tf.data.TextLineDataset(OUTSIDE_FILE).map(
            lambda x: {"x": tf.cast(tf.strings.length(x), tf.int64)}
        )
        store.metadata = make_release_2.NOTES
        train, test = store.subset(COHORT).split(0.3, by="order")
        view = train.preprocess(make_release_2.noisy_batches)
        view.pin_round(1, COHORT, seed=SEED)
        test.pin_round(2, ["0"])
        store.pin_round(3, ["file"])
        cohort = {name: support.values(batches) for name, batches in view.cohort(1, COHORT, seed=SEED).items()}
        store.compact()
    pathlib.Path(OUTSIDE_FILE).unlink()
    (folder / "cohort.json").write_text(json.dumps(cohort) + "\n")
    ds.publish_store(folder / "views.store", TESTDATA / "published-2" / "views")


def write_parquet():
    (folder := TESTDATA / "parquet-1").mkdir()
    with tempfile.TemporaryDirectory() as temporary:
        ds.save_dataset(elements_of_every_kind(), blob := f"{temporary}/rows.zip", record="all")
        assert command.main(["convert", blob, str(folder / "rows.parquet")]) == 0
        with ds.ClientStore(path := f"{temporary}/clients.store", "w") as store:
            store.update({"007": elements_of_every_kind(), "7": elements_of_every_kind().skip(2)})
        assert command.main(["convert", path, str(folder / "clients.parquet")]) == 0


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with mock.patch.object(make_seeds, "FOLDER", SEEDS):
        if not SEEDS.exists():
            SEEDS.mkdir()
            write_pickles()
        else:
            write_stores()
            write_parquet()
            write_seeded_values()
