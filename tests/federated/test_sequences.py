"""`Value.Sequence` messages, with whichever of federated-language and TFF is installed."""

import collections
import os
import sys
import tempfile
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization
from dataset_serialization import CorruptDataError, NotAllowedError, RecordedStageWarning, federated
from dataset_serialization._federated import sequences
from dataset_serialization._federated.sequences import _Sequence
from tests.support import TESTDATA, values

D = tf.data.Dataset
Fields = collections.OrderedDict
Point = collections.namedtuple("Point", ["y", "x"])

FOREIGN = {
    "scalars": ("int64*", [x * 2 for x in range(5)]),
    "singleton_tuple": ("<int64>*", [(x,) for x in range(5)]),
    "namedtuples": ("<u=int64,v=float32>*", [Fields(u=x, v=float(x)) for x in range(5)]),
    "nested": (
        "<b=int32,a=<int64,<u=int64,v=int64>,<y=int64,x=int64>>>*",
        [Fields(b=x, a=(x, Fields(u=x * 2, v=x * 3), Fields(y=x**3, x=x**2))) for x in range(5)],
    ),
    "batched_slices": (
        "<word=str[?],count=int32[?]>*",
        [Fields(word=[b"a", b"b"], count=[1, 2]), Fields(word=[b"c"], count=[3])],
    ),
}


def foreign(version, name):
    return (TESTDATA / f"tff-{version}" / f"{name}.sequence.pb").read_bytes()


def round_trip(dataset):
    return federated.deserialize_sequence_value(federated.serialize_sequence_value(dataset))


class SequenceTest(parameterized.TestCase):
    def assert_elements(self, dataset, expected):
        self.assertEqual(repr(values(dataset)), repr(expected))  # Containers and the order of fields count too.

    @parameterized.product(version=["0.13.1", "0.87.0"], name=list(FOREIGN))
    def test_messages_that_tff_wrote(self, version, name):
        dataset, sequence_type = federated.deserialize_sequence_value(foreign(version, name))
        self.assertIsInstance(sequence_type, sequences.type_system().types.SequenceType)
        self.assertEqual(str(sequence_type), FOREIGN[name][0])
        self.assert_elements(dataset, FOREIGN[name][1])
        again, again_type = round_trip(dataset)
        self.assertEqual(again_type, sequence_type)
        self.assert_elements(again, FOREIGN[name][1])

    @parameterized.parameters(Point, Fields)
    def test_unsorted_fields_are_typed_in_their_order_and_written_sorted(self, container):
        data = federated.serialize_sequence_value(D.from_tensors(container(y=100, x=1)))
        dataset, sequence_type = federated.deserialize_sequence_value(data)
        self.assertEqual(str(sequence_type), "<y=int32,x=int32>*")
        self.assert_elements(dataset, [Fields(y=100, x=1)])
        variant = tf.raw_ops.DatasetFromGraph(graph_def=_Sequence.FromString(data).serialized_graph_def)
        self.assert_elements(tf.data.experimental.from_variant(variant, (tf.TensorSpec([], tf.int32),) * 2), [(1, 100)])

    def test_dtypes_and_shapes(self):
        dtypes = (tf.bool, tf.uint8, tf.float16, tf.bfloat16, tf.float64, tf.complex64)
        source = D.range(2).map(
            lambda x: (*(tf.cast([x], dtype) for dtype in dtypes), tf.range(x), tf.squeeze(tf.range(x)))
        )
        dataset, _ = round_trip(source)
        self.assertEqual((dataset.element_spec, values(dataset)), (source.element_spec, values(source)))

    def test_large_tensors_and_python_stages_are_inside_the_graph(self):
        large = np.random.RandomState(0).rand(3, 50_000)
        python = D.from_generator(lambda: range(3), output_signature=tf.TensorSpec([], tf.int64))
        with self.assertWarns(RecordedStageWarning):
            dataset, _ = round_trip(D.zip((python, D.from_tensor_slices(large))))
        self.assertEqual(values(dataset), list(enumerate(large.tolist())))

    def test_takes_a_message(self):
        dataset, _ = federated.deserialize_sequence_value(_Sequence.FromString(foreign("0.87.0", "scalars")))
        self.assert_elements(dataset, FOREIGN["scalars"][1])

    @parameterized.named_parameters(
        ("ragged", lambda: D.from_tensors({"words": tf.ragged.constant([[1], []])}), "'words'"),
        ("windows", lambda: D.range(2).window(1), "dense"),
        ("number_key", lambda: D.from_tensors({1: 1}), "key 1"),
        ("list", lambda: [1, 2], "tf.data.Dataset"),
    )
    def test_what_no_federated_type_holds(self, make, message):
        self.assertRaisesRegex(TypeError, message, federated.serialize_sequence_value, make())

    def test_neither_payload(self):
        typed = _Sequence(element_type=_Sequence.FromString(foreign("0.87.0", "scalars")).element_type)
        for message in (b"", typed):
            self.assertRaisesRegex(NotImplementedError, "neither", federated.deserialize_sequence_value, message)

    @parameterized.parameters("0.13.1", "0.87.0")
    def test_malformed_messages(self, version):
        self.assertRaises(TypeError, federated.deserialize_sequence_value, "text")
        self.assertRaises(CorruptDataError, federated.deserialize_sequence_value, foreign(version, "nested")[:-9])
        message = _Sequence.FromString(foreign(version, "nested"))
        for element_type in (b"", b"\xff", _Sequence.FromString(foreign(version, "scalars")).element_type):
            message.element_type = element_type
            self.assertRaises(CorruptDataError, federated.deserialize_sequence_value, message)

    def test_both_payloads_are_audited(self):
        target = os.path.join(self.enter_context(tempfile.TemporaryDirectory()), "cache")
        writer = D.range(3).cache(target)
        message = _Sequence.FromString(federated.serialize_sequence_value(writer))
        zipped = _Sequence(
            element_type=message.element_type, zipped_saved_model=dataset_serialization.serialize_dataset(writer)
        )
        for each in (message, zipped):
            self.assertRaisesRegex(NotAllowedError, "write_files", federated.deserialize_sequence_value, each)
        self.assertEmpty(os.listdir(os.path.dirname(target)))
        dataset, _ = federated.deserialize_sequence_value(message, allow=["read_files", "write_files"])
        self.assert_elements(dataset, [0, 1, 2])

    def test_both_payloads_read_only_what_is_granted(self):
        lines = tf.data.TextLineDataset(__file__).take(1)
        message = _Sequence.FromString(federated.serialize_sequence_value(lines))
        zipped = _Sequence(
            element_type=message.element_type, zipped_saved_model=dataset_serialization.serialize_dataset(lines)
        )
        for each in (message, zipped):
            self.assertRaisesRegex(NotAllowedError, "read_from=", federated.deserialize_sequence_value, each)
            self.assert_elements(federated.deserialize_sequence_value(each, read_from=__file__)[0], values(lines))

    def test_a_missing_library_gives_its_install_command(self):
        with mock.patch.dict(sys.modules, federated_language=None, tensorflow_federated=None):
            with self.assertRaisesRegex(ImportError, r'pip install "\.\[federated\]"'):
                federated.serialize_sequence_value(D.range(1))
            with self.assertRaisesRegex(ImportError, r'uv pip install "\.\[tff\]" --override tff-overrides.txt'):
                sequences.tensorflow_federated()


if __name__ == "__main__":
    absltest.main()
