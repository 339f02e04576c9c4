"""What the writer refuses, and what the reader makes of damaged documents."""

import base64
import collections
import copy
import dataclasses
import functools
import json
import os
import random
import sys
import tempfile

import attrs
import numpy as np
import safetensors.numpy
import tensorflow as tf
from absl.testing import absltest, parameterized

from dataset_serialization import CorruptDataError, NotAllowedError, SerializationError, SizeLimitError
from dataset_serialization._structure import codec
from dataset_serialization.tensor_json import from_json, to_json
from testdata import make_json


class Positive(tf.experimental.ExtensionType):
    number: tf.Tensor

    def __validate__(self):
        if self.number <= 0:
            raise ValueError("not positive")


@dataclasses.dataclass
class Plain:
    number: int = 1


@attrs.define(slots=False)
class Derived:
    number: int = 1

    def __attrs_post_init__(self):
        self.double = self.number * 2


@attrs.frozen(cache_hash=True)
class Hashed:
    number: int = 1


class Named(dict):
    def __init__(self, name, entries):
        super().__init__(entries)
        self.name = name


def labelled_point():
    point = type("Labelled", (make_json.Point,), {})(1, 2)
    point.label = "a"
    return point


def changed(value, /, **fields):
    return {**to_json(value), **fields}


def tensor_node(payload):
    return changed(tf.constant(1), data=to_json(payload))


def by_hand(dtype, shape, values):
    header = json.dumps({"data": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(values)]}}).encode()
    return tensor_node(len(header).to_bytes(8, "little") + header + values)


def integers(values):
    return to_json(tf.constant(values, tf.int64))


def ragged(**fields):
    return changed(tf.ragged.constant([[1], [2, 3]]), **fields)


def sparse(**fields):
    return changed(tf.SparseTensor([[1]], [5], [2]), **fields)


def raw(**fields):
    return changed(tf.constant([1j]), **fields)


def nested(depth, wrap, leaf):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), leaf)


class WriterTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("object", object),
        ("function", lambda: len),
        ("dataclass", Plain),
        ("attrs_with_more_state", Derived),
        ("attrs_with_a_cached_hash", Hashed),
        ("namedtuple_with_more_state", labelled_point),
        ("subclass_of_str", lambda: type("Text", (str,), {})("a")),
        ("subclass_of_list", lambda: type("Items", (list,), {})()),
        ("mapping_with_more_state", lambda: Named("a", {})),
        ("own_default_factory", lambda: collections.defaultdict(lambda: 1)),
        ("object_array", lambda: np.array([None])),
        ("masked_array", lambda: np.ma.array([1])),
        ("variant", tf.raw_ops.OptionalNone),
        ("resource", lambda: tf.Variable(1).handle),
        ("iterator", lambda: iter(tf.data.Dataset.range(1))),
        ("tensor_array", lambda: tf.TensorArray(tf.int32, 1)),
    )
    def test_refuses_by_place(self, make):
        with self.assertRaisesRegex(TypeError, r"value\['a'\]\[1\]") as caught:
            to_json({"a": (0, make())})
        self.assertIsInstance(caught.exception, SerializationError)

    def test_refuses_parts_that_do_not_fit(self):
        for value in (tf.SparseTensor([[5]], [1], [2]), tf.RaggedTensor.from_row_splits([1], [0, 5], validate=False)):
            with self.assertRaisesRegex(ValueError, r"value\[0\]"):
                to_json([value])

    def test_refuses_a_symbolic_tensor(self):
        for value in (tf.constant(1), tf.ragged.constant([[1]])):
            with self.assertRaisesRegex(TypeError, "no value yet"):
                tf.function(to_json, autograph=False)(value)

    def test_passes_options_to_datasets(self):
        with self.assertRaisesRegex(SizeLimitError, r"value\[0\].*max_serialized_size_bytes"):
            to_json([tf.data.Dataset.range(1)], max_serialized_size_bytes=10)
        with self.assertRaisesRegex(TypeError, "compresion"):
            to_json(1, compresion="deflate")


class LimitTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("list", lambda inner: [inner]),
        ("dict", lambda inner: {"a": inner}),
        ("ordered_dict", lambda inner: collections.OrderedDict(a=inner)),
        ("namedtuple", lambda inner: make_json.Point(inner, 0)),
        ("attrs", lambda inner: make_json.Settings(inner, 0)),
    )
    def test_nesting(self, wrap):
        deepest = nested(100, wrap, tf.SparseTensor([[0]], ["a"], [1]))
        document = json.loads(json.dumps(to_json(deepest)))
        self.assertIsInstance(from_json(document), type(deepest))
        with self.assertRaisesRegex(SizeLimitError, "100 levels"):
            to_json(wrap(deepest))
        with self.assertRaisesRegex(SizeLimitError, "100 levels"):
            from_json([document])

    def test_cycle(self):
        cycle = []
        cycle.append(cycle)
        for function in (to_json, from_json):
            with self.assertRaises(SizeLimitError):
                function(cycle)

    def test_digits(self):
        self.assertEqual(json.loads(json.dumps(to_json(10**4300 - 1))), 10**4300 - 1)
        with self.assertRaisesRegex(SizeLimitError, "4300 digits"):
            to_json(-(10**4300))

    def test_rank(self):
        self.assertEqual(from_json(to_json(tf.reshape(1, [1] * 32))).shape.rank, 32)
        with self.assertRaisesRegex(SizeLimitError, "33 dimensions"):
            to_json(tf.reshape(1, [1] * 33))
        with self.assertRaisesRegex(SizeLimitError, "33 dimensions"):
            from_json(by_hand("U8", [1] * 33, b"a"))


class ReaderTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("unknown_type", lambda: {"__type__": "os.system", "__version__": 1}, "'os.system' is unknown"),
        ("type_is_a_list", lambda: {"__type__": []}, "'__type__' must be a str"),
        ("old_version", lambda: changed(b"", __version__=2), "version 2 of 'bytes'"),
        ("no_version", lambda: {"__type__": "bytes"}, "__version__ of 'bytes'"),
        ("boolean_version", lambda: changed((), __version__=True), "must be an integer"),
        ("missing_key", lambda: {"__type__": "bytes", "__version__": 3}, "'data' is missing"),
        ("not_base64", lambda: changed(b"", data="AA!A"), "base64"),
        ("not_json", lambda: tf.Variable(1).handle, "is not JSON"),
        ("side_file", lambda: {"__type__": "bytes", "__version__": 3, "id": "abc"}, "'abc'.*load_json"),
        ("not_safetensors", lambda: tensor_node(b"junk"), r"\['data'\].*safetensors"),
        ("other_tensor_name", lambda: tensor_node(safetensors.numpy.save({"w": np.ones(1)})), "'w'"),
        ("short_payload", lambda: by_hand("F32", [2], b"1234"), "safetensors"),
        ("overflowing_shape", lambda: by_hand("F32", [0, 2**62, 2**62], b""), ""),
        ("boolean_of_two", lambda: by_hand("BOOL", [1], b"\2"), "neither 0 nor 1"),
        ("raw_variant", lambda: raw(dtype="variant"), "'variant'"),
        ("raw_resource", lambda: raw(dtype="resource"), "'resource'"),
        ("raw_reference", lambda: raw(dtype="complex128_ref"), "'complex128_ref'"),
        ("raw_unknown", lambda: raw(dtype="float3"), "'float3'"),
        ("raw_size", lambda: raw(shape=[2]), "16 bytes"),
        ("raw_negative_size", lambda: raw(shape=[-1]), "not a shape"),
        ("string_lengths", lambda: changed(tf.constant(["ab", "c"]), lengths=integers([4, -1])), "lengths"),
        ("sparse_outside", lambda: sparse(indices=integers([[2]])), "within its shape"),
        ("sparse_count", lambda: sparse(values=integers([1, 2])), "do not fit"),
        ("sparse_of_a_list", lambda: sparse(values=[5]), r"\['values'\].*expected a 'tensorflow.tensor'"),
        ("ragged_falling", lambda: ragged(row_splits=integers([0, 4, 3])), "must rise"),
        ("ragged_beyond", lambda: ragged(row_splits=integers([0, 9])), "must rise"),
        ("ragged_uneven", lambda: ragged(uniform_row_length=1), "uniform length"),
        ("repeated_key", lambda: changed({1: 1}, data=[{"key": 1, "value": 1}] * 2), "key 1 is repeated"),
        ("overfull_deque", lambda: changed(collections.deque([1, 2]), maxlen=1), "maxlen"),
        ("namedtuple_fields", lambda: changed(make_json.Point(1, 2), fields=["y", "y"]), "fields"),
        ("tensor_as_metadata", lambda: changed(make_json.Tagged("a", 1), metadata=integers([1])), "metadata"),
        ("component_dtype", lambda: changed(Positive(1), data=[integers(1)]), "does not fit"),
        ("own_validation", lambda: changed(Positive(1), data=[to_json(tf.constant(0))]), "not positive"),
        ("optional_dtype", lambda: changed(tf.experimental.Optional.from_value(1), data=[integers(1)]), "does not fit"),
        ("dataset", lambda: changed(tf.data.Dataset.range(1), data=to_json(b"junk")), ""),
    )
    def test_damage_is_named_with_its_place(self, make, message):
        with self.assertRaisesRegex(CorruptDataError, r"document\['a'\]\[1\].*" + message):
            from_json({"a": [0, make()]})

    def test_newer_version(self):
        with self.assertRaisesRegex(ValueError, r"document\[0\].*'tensorflow.tensor' has version 5.*Upgrade") as caught:
            from_json([changed(tf.constant(1), __version__=5)])
        self.assertIsInstance(caught.exception, SerializationError)
        self.assertNotIsInstance(caught.exception, CorruptDataError)

    def test_a_class_is_never_imported(self):
        for value in (Positive(1), make_json.Settings(1, 2), make_json.Tagged("a", 1), collections.UserDict()):
            text = json.dumps(to_json(value)).replace(f'"{type(value).__module__}"', '"this"')
            with self.assertRaisesRegex(SerializationError, "Import th"):
                from_json(json.loads(text.replace(type(value).__name__, "Absent")))
        self.assertNotIn("this", sys.modules)

    def test_no_spec_turns_a_tensor_into_a_handle(self):
        dataset = tf.data.Dataset.range(1)
        handles = (dataset.element_spec, tf.data.DatasetSpec(dataset.element_spec), tf.TensorArraySpec())
        for spec in (*handles, tf.data.IteratorSpec(dataset.element_spec), tf.OptionalSpec(dataset.element_spec)):
            for component in (integers(1), to_json(dataset), to_json(tf.Variable(1))):
                with self.assertRaises(CorruptDataError):
                    from_json(changed(Positive(1), spec=codec.encode(spec), data=[component]))

    def test_datasets_pass_the_audit(self):
        with tempfile.TemporaryDirectory() as folder:
            writing = tf.data.Dataset.range(2).cache(f"{folder}/cache")
            for value in (writing, tf.experimental.Optional.from_value(writing)):
                with self.assertRaisesRegex(NotAllowedError, r"(?s)document\['a'\].*write_files"):
                    from_json(to_json({"a": value}))
            self.assertEmpty(os.listdir(folder))
            allowed = from_json(to_json(writing), allow=("read_files", "write_files"))
            self.assertEqual(list(allowed.as_numpy_iterator()), [0, 1])

    def test_allow_is_checked_without_a_dataset(self):
        with self.assertRaisesRegex(TypeError, "allow"):
            from_json(1, allow="network")

    def test_mutated_documents_give_only_our_errors(self):
        chance = random.Random(0)
        documents = [json.loads(path.read_bytes()) for path in sorted(make_json.FOLDER.glob("*.json"))]
        seeds = [item for document in documents for item in (document if isinstance(document, list) else [document])]
        spares = [None, True, -1, 2**31, 2**64, 1.5, "", "variant", [], {}]
        spares += [holder[key] for holder, key in slots(seeds)]
        outcomes = collections.Counter()
        for _ in range(3000):
            document = [copy.deepcopy(chance.choice(seeds))]
            holder, key = chance.choice(list(slots(document)))
            if key == "data" and isinstance(holder[key], str) and holder[key]:
                payload = bytearray(base64.b64decode(holder[key]))
                payload[chance.randrange(len(payload))] = chance.choice(b"\0\xff019")
                holder[key] = base64.b64encode(payload).decode()
            else:
                holder[key] = chance.choice(spares[:10] if chance.random() < 0.5 else spares)
            try:
                from_json(document)
                outcomes["read"] += 1
            except SerializationError as error:
                self.assertIn("document[0]", str(error))
                outcomes["refused"] += 1
        self.assertGreater(min(outcomes["read"], outcomes["refused"]), 100)


def slots(node):
    """Yields each list or object within `node`, with each of its keys."""
    if isinstance(node, (dict, list)):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


if __name__ == "__main__":
    absltest.main()
