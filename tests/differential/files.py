"""The small files that random pipelines read. Each process makes them once, and nothing changes them."""

import atexit
import functools
import pathlib
import shutil
import tempfile

import tensorflow as tf

from tests.differential import leaves
from tests.support import D

PARTS, ROWS = 3, 4


@functools.cache
def _root():
    root = pathlib.Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, root)
    _write(root / "data")
    shutil.copytree(root / "data", root / "moved")
    return root


def folder():
    return _root() / "data"


def moved_folder():
    """Returns a copy of `folder()`, for `path_map`."""
    return _root() / "moved"


def paths(pattern):
    return sorted(map(str, folder().glob(pattern)))


def _png(number):
    """The images differ in height."""
    return tf.io.encode_png(leaves.image(number)[: 3 + number % 2]).numpy()


def _write(data):
    data.mkdir()
    for number in range(7):
        (data / f"{number}.png").write_bytes(_png(number))
    for part in range(PARTS):
        numbers = range(ROWS * part, ROWS * (part + 1))
        lines = [leaves.sentence(tf.constant(number, tf.int64)).numpy() for number in numbers]
        (data / f"{part}.txt").write_bytes(b"\n".join([*lines, b"", b""]))
        (data / f"{part}.csv").write_text("age,height,name\n" + "".join(f"{n},{n / 4},n{n}\n" for n in numbers))
        with tf.io.TFRecordWriter(str(data / f"{part}.tfrecord")) as writer:
            for number in numbers:
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(_png(number))
                example.features.feature["label"].int64_list.value.append(number)
                writer.write(example.SerializeToString())
    D.range(7).map(leaves.as_written(leaves.KINDS["example"])).save(str(data / "saved"))
