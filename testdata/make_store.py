"""Wrote store-1/, which is frozen. For a new format version, write a new folder and keep this one."""

import collections
import contextlib
import json
import pathlib
import tempfile
import warnings

import numpy as np
import tensorflow as tf

from dataset_serialization import ClientStore
from dataset_serialization._store.sqlite import contents

D = tf.data.Dataset
FOLDER = pathlib.Path(__file__).resolve().parent / "store-1"


def client(labels: tf.data.Dataset) -> tf.data.Dataset:
    return labels.map(
        lambda label: collections.OrderedDict(y=label, x=(tf.cast(label, tf.float64) / 3, tf.range(label % 3)))
    )


def listed(*labels: int) -> tf.data.Dataset:
    return client(D.from_tensor_slices(np.array(labels, np.int64)))


def main() -> None:
    FOLDER.mkdir()
    path = FOLDER / "clients.store"
    warnings.simplefilter("ignore")
    with ClientStore(path, "w") as store:
        store.update({"replaced": listed(1), "deleted": listed(2, 3), "O'Brien": listed(4), "twin": listed(4)})
        store.pin_round(0, ["replaced", "deleted", "O'Brien"])
        store.pin_round(-1, [])
        store.pin_round(0, ["twin"], run="é\0")
        store["replaced"] = listed(5)
        del store["deleted"]
        store.update({"": listed(), "nul\0\udc80": listed(6), "infinite": listed(7).repeat()})
        store["unseeded"] = listed(8, 8).shuffle(2)
        store["recorded"] = client(D.from_generator(lambda: [9, 10], output_signature=tf.TensorSpec([], tf.int64)))
        store["outside"] = client(tf.data.TextLineDataset("/no-such-file").take(0).map(lambda line: np.int64(0)))
    with (
        ClientStore(path, "a", embed_files=True, compression="deflate") as store,
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
    ):
        pathlib.Path("label.txt").write_text("11\n")
        store["embedded"] = client(
            tf.data.TextLineDataset("label.txt").map(lambda line: tf.strings.to_number(line, tf.int64))
        )
    contents.CHUNK_BYTES = 50_000  # A reader takes chunks of any size, and small ones keep this file small.
    with ClientStore(path, "a") as store:
        store["chunked"] = client(D.from_tensor_slices(np.arange(20_000)).skip(19_998))
        store.compact()
    labels = {"replaced": [5], "O'Brien": [4], "twin": [4], "": [], "nul\0\udc80": [6], "infinite": [7, 7, 7]}
    labels |= {"unseeded": [8, 8], "recorded": [9, 10], "outside": [], "embedded": [11], "chunked": [19_998, 19_999]}
    rounds = {"default": {-1: {}, 0: {"replaced": [1], "deleted": [2, 3], "O'Brien": [4]}}, "é\0": {0: {"twin": [4]}}}
    (FOLDER / "labels.json").write_text(json.dumps({"clients": labels, "rounds": rounds}, indent=1) + "\n")


if __name__ == "__main__":
    main()
