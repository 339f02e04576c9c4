"""The values behind the documents in json-1/, and the script that wrote them.

The documents are frozen: every later version must read them. `python -m testdata.make_json` adds those that are
missing, and changes none. Use the oldest supported TensorFlow.
"""

import collections
import dataclasses
import datetime
import pathlib

import attrs
import numpy as np
import tensorflow as tf

from dataset_serialization import tensor_json

FOLDER = pathlib.Path(__file__).parent / "json-1"

Point = collections.namedtuple("Point", ["y", "x"])


class Masked(tf.experimental.ExtensionType):
    values: tf.RaggedTensor
    mask: tf.Tensor
    label: str


@attrs.frozen
class Settings:
    rate: float
    weights: tf.Tensor


@dataclasses.dataclass
class Tagged:
    tag: str
    tensor: tf.Tensor

    def __tf_flatten__(self):
        return (self.tag,), (self.tensor,)

    @classmethod
    def __tf_unflatten__(cls, metadata, components):
        return cls(*metadata, *components)


def values():
    """Returns the value of each document, by the stem of its file."""
    ragged = tf.ragged.constant([[1.5, 2.5], [], [3.5]])
    return {
        "plain": {
            "json": [None, True, 2**70, -0.0, 1.5, "é"],
            "floats": [float("inf"), float("-inf"), float("nan")],
            "bytes": b"\x00\xff",
            "surrogate": "\udcff",
            "constants": [1 + 2j, datetime.date(2020, 2, 29), frozenset({1}), tf.int8, tf.TensorShape([None, 2])],
            "numpy": [np.arange(4, dtype=np.int16).reshape(2, 2), np.float32(0.1)],
        },
        "containers": [
            (1, [2]),
            {1, 2},
            collections.deque([1], 3),
            {1: "a", (2, 3): "b"},
            {"__type__": "bytes"},
            collections.OrderedDict(z=1, a=2),
            collections.defaultdict(list, a=[1]),
            Point(y=tf.constant(1), x=2),
            Settings(0.5, tf.constant([1.0])),
            Tagged("tag", tf.constant(2)),
        ],
        "tensors": [
            tf.constant([[1.5, -0.0]]),
            tf.constant(1.5, tf.bfloat16),
            tf.zeros([0, 3], tf.int64),
            tf.constant([1 + 2j], tf.complex64),
            tf.constant([1 + 2j], tf.complex128),
            tf.constant([-1, 1], tf.qint8),
            tf.constant([[b"", b"\xff\x00"]]),
            tf.Variable([1.0, 2.0], name="w", trainable=False),
            tf.Variable([1], name="growing", shape=[None]),
        ],
        "composites": [
            tf.SparseTensor([[0, 1]], [b"a"], [2, 3]),
            ragged,
            tf.RaggedTensor.from_uniform_row_length(ragged, 3),
            tf.IndexedSlices(tf.constant([[1.0]]), tf.constant([2]), tf.constant([3, 1])),
            Masked(ragged, [True, False, True], "train"),
            tf.experimental.Optional.from_value({"a": ragged}),
            tf.experimental.Optional.empty(tf.TensorSpec([None], tf.int32)),
        ],
        "specs": [
            tf.TensorSpec([None, 2], tf.float32, "x"),
            tf.RaggedTensorSpec([None, None], tf.string),
            tf.SparseTensorSpec([2, None], tf.int64),
            tf.type_spec_from_value(Masked(ragged, [True], "train")),
        ],
        "dataset": {"data": tf.data.Dataset.range(5).map(lambda x: {"square": x * x}).batch(2)},
        "side_file": tf.range(100),
    }


def main():
    for stem, value in values().items():
        path = FOLDER / f"{stem}.json"
        if not path.exists():
            tensor_json.save_json(value, path, max_inline_bytes=0 if stem == "side_file" else None)


if __name__ == "__main__":
    from testdata import make_json  # So that the documents name this module, and not __main__.

    make_json.main()
