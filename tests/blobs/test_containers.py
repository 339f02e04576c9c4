"""Elements come back in their containers, and no blob causes an import."""

import collections
import dataclasses
import json
import sys
import types
from unittest import mock

import attrs
import hypothesis
import tensorflow as tf
from absl.testing import absltest, parameterized
from hypothesis import strategies as st

import dataset_serialization as ds
from dataset_serialization._structure import codec
from tests import pipelines, support
from tests.support import INT, D, values

LEAVES = st.sampled_from(
    [
        lambda x: x,
        lambda x: None,
        lambda x: tf.strings.as_string(x),
        lambda x: tf.cast(tf.range(x), tf.float16),
        lambda x: tf.ragged.range([x]),
        pipelines.diagonal,
        tf.experimental.Optional.from_value,
        D.range,
    ]
)
KEYS = st.one_of(
    *(st.lists(key, unique=True, min_size=3, max_size=3) for key in (st.text(), st.integers(), st.binary()))
)


def containers(children):
    def container(kind, keys, builders):
        def build(x):
            items = [builder(x + offset) for offset, builder in enumerate(builders)]
            if kind is tuple:
                return tuple(items)
            if kind is collections.namedtuple:
                return kind("Made", ["z", "a", "m"][: len(items)])(*items)
            return kind(zip(keys, items, strict=False))

        return build

    kinds = st.sampled_from([tuple, dict, collections.OrderedDict, collections.namedtuple])
    return st.builds(container, kinds, KEYS, st.lists(children, max_size=3))


def module_with(source):
    module = types.ModuleType("sender")
    vars(module).update(collections=collections, dataclasses=dataclasses, attrs=attrs, tf=tf)
    with mock.patch.dict(sys.modules, sender=module):
        exec(source, vars(module))
    return module


def written_by(source):
    """Returns a blob whose elements are `Thing(x, -x)`, of a module that is not loaded any more."""
    module = module_with(source)
    with mock.patch.dict(sys.modules, sender=module):
        return ds.serialize_dataset(D.range(1, 3).map(lambda x: module.Thing(x, -x)))


NAMEDTUPLE = "Thing = collections.namedtuple('Thing', 'b a')"
ATTRS = "@attrs.define\nclass Thing:\n b: object\n a: object"
EXTENSION = "class Thing(tf.experimental.ExtensionType):\n b: tf.Tensor\n a: tf.Tensor"
DATACLASS = """
@dataclasses.dataclass
class Thing:
    b: object
    a: object
    def __tf_flatten__(self): return None, (self.b, self.a)
    @classmethod
    def __tf_unflatten__(cls, _, parts): return cls(*parts)
"""


class ContainersTest(support.TestCase):
    @support.seeded(30)
    @hypothesis.given(containers(st.recursive(LEAVES, containers, max_leaves=6)))
    def test_random_structures_cross_a_process(self, build):
        dataset = D.range(2).map(tf.autograph.experimental.do_not_convert(lambda x: (x, build(x))))
        received = support.elsewhere(support.observe_blob, ds.serialize_dataset(dataset))
        self.assert_same(support.observe(dataset), received)

    @parameterized.parameters(NAMEDTUPLE, ATTRS, DATACLASS, EXTENSION)
    def test_receivers_own_class_is_used(self, source):
        blob, own = written_by(source), module_with(source)
        with mock.patch.dict(sys.modules, sender=own):
            element = next(iter(ds.deserialize_dataset(blob)))
        self.assertIs(type(element), own.Thing)
        self.assertEqual((int(element.b), int(element.a)), (1, -1))

    def test_namedtuple_is_rebuilt_where_the_receivers_has_other_fields(self):
        blob, own = written_by(NAMEDTUPLE), module_with(NAMEDTUPLE.replace("b a", "a b"))
        with mock.patch.dict(sys.modules, sender=own):
            one, other = ds.deserialize_dataset(blob), ds.deserialize_dataset(blob)
        self.assertEqual(repr(values(one.concatenate(other))[-1]), "Thing(b=2, a=-2)")

    @parameterized.parameters(ATTRS, DATACLASS, EXTENSION)
    def test_missing_class_is_named_and_not_imported(self, source):
        blob, folder = written_by(source), self.folder()
        (folder / "sender.py").write_text("raise AssertionError('imported')")
        with (
            mock.patch.object(sys, "path", [str(folder), *sys.path]),
            self.assertRaisesRegex(ds.SerializationError, "'Thing' of the module 'sender'.*element_spec="),
        ):
            ds.deserialize_dataset(blob)
        self.assertIn("Thing", str(ds.inspect_dataset(blob)))

    @parameterized.parameters(NAMEDTUPLE, ATTRS, DATACLASS)
    def test_element_spec_stands_in_for_a_missing_class(self, source):
        restored = ds.deserialize_dataset(written_by(source), element_spec={"a": INT, "b": INT})
        self.assertEqual(values(restored), [{"a": -1, "b": 1}, {"a": -2, "b": 2}])

    def test_key_that_cannot_be_stored_is_refused_by_the_writer(self):
        with self.assertRaisesRegex(ds.SerializationError, "cannot be stored"):
            ds.serialize_dataset(D.from_tensors({object(): 1}))

    def test_spec_has_a_fixed_form(self):
        spec = collections.OrderedDict(y=(INT,), x=tf.RaggedTensorSpec([2, None], tf.string))
        ragged = [{"type": "shape", "value": [2, None]}, {"type": "dtype", "value": "string"}, 1]
        items = [
            {"type": "tuple", "items": [{"type": "tensor", "dtype": "int64", "shape": []}]},
            {"type": "ragged", "state": [*ragged, {"type": "dtype", "value": "int64"}]},
        ]
        stored = json.loads(json.dumps(codec.encode(spec)))
        self.assertEqual(stored, {"type": "ordered_dict", "keys": ["y", "x"], "items": items})
        self.assertEqual(codec.decode(stored), spec)


if __name__ == "__main__":
    absltest.main()
