"""Values come back as they were: in memory, from files, and from documents that are frozen or foreign."""

import collections
import dataclasses
import enum
import json
import math
import pathlib
import struct
import tempfile
import types
from collections.abc import Mapping

import attrs
import hypothesis
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from hypothesis import strategies
from hypothesis.extra import numpy as numpy_strategies

from dataset_serialization import tensor_json
from dataset_serialization._json import nodes
from testdata import make_json
from tests.support import TESTDATA, seeded

_EXPORTED = [*vars(tf.dtypes).values(), *vars(tf.dtypes.experimental).values()]
DTYPES = sorted({item for item in _EXPORTED if isinstance(item, tf.DType)} - {tf.variant, tf.resource}, key=str)
SHAPES = numpy_strategies.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)


def exact(value):
    """A form that is equal only for the same classes, order and bits."""
    if isinstance(value, tf.Variable):
        return "variable", value.name, value.trainable, str(value.shape), exact(value.read_value())
    if isinstance(value, tf.Tensor):
        flat = tf.reshape(value, [-1]).numpy()
        return "tensor", value.dtype, value.shape, flat.tolist() if value.dtype == tf.string else flat.tobytes()
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, tf.data.Dataset):
        return "dataset", value.element_spec, exact(list(value))
    if isinstance(value, tf.experimental.Optional):
        return "optional", value.element_spec, exact([value.get_value()] if value.has_value() else [])
    if isinstance(value, tf.experimental.ExtensionType):
        return type(value), tf.type_spec_from_value(value), exact([vars(value)[name] for name in fields_of(value)])
    if isinstance(value, (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)):
        return tf.type_spec_from_value(value), exact(tf.nest.flatten(value, expand_composites=True))
    if isinstance(value, Mapping):
        items = {key: exact(item) for key, item in value.items()}
        return type(value), getattr(value, "default_factory", None), items if type(value) is dict else [*items.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return type(value), getattr(value, "maxlen", None), [exact(item) for item in value]
    if type(value) in (make_json.Settings, make_json.Tagged):
        return type(value), exact([getattr(value, name) for name in fields_of(value)])
    return type(value), struct.pack("d", value) if isinstance(value, float) else value


def fields_of(value):
    if dataclasses.is_dataclass(value) or attrs.has(type(value)):
        return list(type(value).__annotations__)
    return sorted(name for name in vars(value) if not name.startswith("_tf_extension_type"))


def round_trip(value):
    return tensor_json.from_json(json.loads(json.dumps(tensor_json.to_json(value), allow_nan=False, sort_keys=True)))


@strategies.composite
def tensors(draw, dtypes=DTYPES, shapes=SHAPES):
    dtype, shape = draw(strategies.sampled_from(dtypes)), draw(shapes)
    count = math.prod(shape)
    if dtype == tf.string:
        flat = draw(strategies.lists(strategies.binary(), min_size=count, max_size=count))
    elif dtype == tf.bool:
        flat = draw(numpy_strategies.arrays(bool, count))
    else:
        size = count * np.dtype(dtype.as_numpy_dtype).itemsize
        flat = np.frombuffer(draw(strategies.binary(min_size=size, max_size=size)), dtype.as_numpy_dtype)
    return tf.reshape(tf.constant(flat, dtype), tf.constant(shape, tf.int64))


@strategies.composite
def ragged_tensors(draw):
    value = draw(tensors(shapes=SHAPES.filter(len)))
    count, dtype = value.shape[0], draw(strategies.sampled_from([tf.int32, tf.int64]))
    for _ in range(draw(strategies.integers(1, 3))):
        cuts = sorted(draw(strategies.lists(strategies.integers(0, count), max_size=3)))
        value = tf.RaggedTensor.from_row_splits(value, tf.constant([0, *cuts, count], dtype), validate=False)
        count = len(cuts) + 1
    return value


@strategies.composite
def sparse_tensors(draw):
    mask = draw(numpy_strategies.arrays(bool, SHAPES.filter(len)))
    values = draw(tensors(shapes=strategies.just((int(mask.sum()),))))
    return tf.SparseTensor(np.argwhere(mask)[::-1], values, mask.shape)


def containers(children):
    lists = strategies.lists(children, max_size=3)
    names = strategies.text(max_size=2) | strategies.sampled_from(["__type__", "__version__", "data"])
    keys = names | strategies.integers() | strategies.none() | strategies.tuples(strategies.binary(max_size=2))
    dicts = strategies.dictionaries(names, children, max_size=3) | strategies.dictionaries(keys, children, max_size=3)
    return strategies.one_of(
        lists,
        lists.map(tuple),
        lists.map(collections.deque),
        dicts,
        dicts.map(collections.OrderedDict),
        dicts.map(types.MappingProxyType),
        dicts.map(collections.UserDict),
        dicts.map(lambda entries: collections.defaultdict(list, entries)),
        strategies.sets(keys, max_size=3),
        strategies.builds(make_json.Point, children, children),
        strategies.builds(make_json.Settings, children, children),
        strategies.builds(make_json.Tagged, names, children),
    )


LEAVES = strategies.one_of(
    strategies.none(),
    strategies.booleans(),
    strategies.integers(),
    strategies.floats(),
    strategies.text(strategies.characters(exclude_categories=())),
    strategies.binary(),
    tensors(),
    ragged_tensors(),
    sparse_tensors(),
    strategies.builds(make_json.Masked, ragged_tensors(), tensors(), strategies.text()),
    numpy_strategies.arrays(strategies.sampled_from([np.bool_, np.uint16, np.float64]), SHAPES),
    strategies.builds(
        tf.Variable, tensors([tf.float32, tf.int64, tf.string]), strategies.booleans(), name=strategies.just("a/w:0")
    ),
)


class Colour(enum.Enum):
    RED = 1


class RoundTripTest(parameterized.TestCase):
    @parameterized.named_parameters((dtype.name, dtype) for dtype in DTYPES)
    def test_every_dtype_bit_for_bit(self, dtype):
        @seeded(20)
        @hypothesis.given(tensors([dtype]))
        def check(tensor):
            self.assertEqual(exact(round_trip(tensor)), exact(tensor))

        check()

    @seeded(150)
    @hypothesis.given(strategies.recursive(LEAVES, containers, max_leaves=6))
    def test_any_nest(self, value):
        self.assertEqual(exact(round_trip(value)), exact(value))

    @seeded(40)
    @hypothesis.given(containers(LEAVES))
    def test_any_nest_in_side_files(self, value):
        with tempfile.TemporaryDirectory() as folder:
            tensor_json.save_json(value, f"{folder}/value.json", max_inline_bytes=0)
            self.assertEqual(exact(tensor_json.load_json(f"{folder}/value.json")), exact(value))

    @parameterized.named_parameters(
        ("signalling_nan", lambda: tf.bitcast(tf.constant(0x7F800001), tf.float32)),
        ("trailing_zero_bytes", lambda: tf.constant(b"a\0\0")),
        ("huge_and_empty", lambda: [tf.zeros([2**40, 0]), tf.reshape(tf.constant([], tf.string), [2**40, 0])]),
        ("split_surrogate_pair", lambda: {"\ud83d\ude00": "\ud83d\ude00"}),
        ("strided_array", lambda: np.arange(12).reshape(3, 4).T[::2]),
        ("numpy_scalars", lambda: [np.float64("nan"), np.bool_(True), np.complex128(1j), np.str_("a")]),
        ("enum", lambda: {Colour.RED: Colour.RED}),
        ("counter", lambda: collections.Counter("abb")),
        ("scalar_sparse", lambda: tf.SparseTensor(tf.zeros([1, 0], tf.int64), [1], tf.zeros([0], tf.int64))),
        ("no_uniform_values", lambda: tf.RaggedTensor.from_uniform_row_length(tf.zeros([0]), 0, nrows=3)),
        ("slices_without_shape", lambda: tf.IndexedSlices(tf.ones([1, 2]), tf.constant([3]))),
        ("optional_with_none", lambda: tf.experimental.Optional.from_value((None, 1))),
        ("optional_dataset", lambda: tf.experimental.Optional.from_value(tf.data.Dataset.range(2))),
        ("looser_optional", lambda: iter(tf.data.Dataset.range(3).batch(2)).get_next_as_optional()),
        ("dataset_spec", lambda: tf.data.DatasetSpec({"a": make_json.Point(tf.TensorSpec([]), tf.TensorSpec([1]))})),
        ("document_in_a_document", lambda: tensor_json.to_json(tf.constant(1))),
    )
    def test_edge(self, make):
        self.assertEqual(exact(round_trip(make())), exact(make()))

    def test_structured_tensor(self):
        rows = [{"a": [1], "b": {"c": b"x"}}, {"a": [2, 3], "b": {"c": b"y"}}]
        self.assertEqual(round_trip(tf.experimental.StructuredTensor.from_pyval(rows)).to_pyval(), rows)

    def test_containers_of_a_module(self):
        module = tf.Module()
        module.state = {"a": [1, (2, [3])], "b": collections.OrderedDict(z=1)}
        self.assertEqual(
            exact(round_trip(module.state)), exact({"a": [1, (2, [3])], "b": collections.OrderedDict(z=1)})
        )

    def test_plain_json_stays_plain(self):
        value = {"a": [1, 2.5, None, True, "é"], "__version__": {}}
        self.assertEqual(tensor_json.to_json(value), value)

    def test_reading_while_tracing(self):
        document = tensor_json.to_json(tf.ragged.constant([[1], [2, 3]]))
        self.assertEqual(
            tf.function(lambda: tensor_json.from_json(document) + 1, autograph=False)().to_list(), [[2], [3, 4]]
        )

    def test_namedtuple_whose_class_is_not_loaded(self):
        document = {**tensor_json.to_json(make_json.Point(1, 2)), "origin": {"module": "absent", "name": "Spot"}}
        self.assertEqual(repr(tensor_json.from_json(document)), "Spot(y=1, x=2)")


class FrozenDocumentTest(parameterized.TestCase):
    def test_each_document_has_its_value(self):
        expected = make_json.values()
        self.assertCountEqual([path.stem for path in make_json.FOLDER.glob("*.json")], expected)
        for stem, value in expected.items():
            with self.subTest(stem):
                self.assertEqual(exact(tensor_json.load_json(make_json.FOLDER / f"{stem}.json")), exact(value))

    def test_every_kind_of_node_is_frozen(self):
        found = set()
        for path in make_json.FOLDER.glob("*.json"):
            json.loads(
                path.read_bytes(), object_hook=lambda node: found.add((node.get("__type__"), node.get("__version__")))
            )
        self.assertContainsSubset({kind.value for kind in nodes.Kind}, found)

    @parameterized.parameters("utf-8", "utf-8-sig", "utf-16")
    def test_saved_again_by_an_editor(self, encoding):
        value = {stem: item for stem, item in make_json.values().items() if stem != "dataset"}
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "value.json")
            tensor_json.save_json(value, path, max_inline_bytes=200)
            text = json.dumps(json.loads(path.read_bytes()), indent="\t", sort_keys=True, ensure_ascii=False)
            path.write_text(text, encoding, newline="\r\n")
            self.assertEqual(exact(tensor_json.load_json(path)), exact(value))


def turbo_broccoli_values():
    matrix = tf.constant([[0, 1, 2], [3, 4, 5]])
    return {
        "tensor_float32": tf.cast(matrix, tf.float32),
        "tensor_int64": tf.cast(matrix, tf.int64),
        "tensor_bool": tf.cast(matrix, tf.bool),
        "tensor_scalar_float": tf.constant(1.5),
        "tensor_empty_0x3": tf.zeros([0, 3], tf.int64),
        "tensor_nan_inf": tf.constant([math.nan, math.inf, -math.inf, -0.0]),
        "tensor_large": tf.reshape(tf.range(2500.0), [50, 50]),
        "sparse": tf.SparseTensor([[0, 1], [2, 3]], [1.5, 2.5], [3, 4]),
        "variable": tf.Variable([1.0, 2.0], name="w"),
        "bytes_small": b"\x00\xffhello",
        "nest_dict": {"a": [tf.constant(1), None], "b": "s"},
    }


class TurboBroccoliTest(absltest.TestCase):
    FOLDER = TESTDATA / "turbo-broccoli-4.12.2"

    def test_its_documents_open(self):
        found = {path.stem: tensor_json.load_json(path) for path in self.FOLDER.glob("*.json")}
        self.assertEqual(exact(found), exact(turbo_broccoli_values()))

    def test_we_write_the_same_documents(self):
        for stem, value in turbo_broccoli_values().items():
            with self.subTest(stem), tempfile.TemporaryDirectory() as folder:
                tensor_json.save_json(value, f"{folder}/{stem}.json", max_inline_bytes=6000)
                ours, theirs = (
                    [path.read_bytes() for path in pathlib.Path(place).glob(f"{stem}.*.tb")]
                    or json.loads(pathlib.Path(place, f"{stem}.json").read_bytes())
                    for place in (folder, self.FOLDER)
                )
                self.assertEqual(ours, theirs)

    def test_its_namedtuple(self):
        document = {"__type__": "collections.namedtuple", "__version__": 2, "class": "P", "data": {"y": 1, "x": 2}}
        self.assertEqual(repr(tensor_json.from_json(document)), "P(y=1, x=2)")

    def test_its_bare_nan(self):
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "a.json").write_text("[NaN, -Infinity]")
            self.assertEqual(repr(tensor_json.load_json(f"{folder}/a.json")), "[nan, -inf]")


if __name__ == "__main__":
    absltest.main()
