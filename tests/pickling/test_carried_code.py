"""Python stages that travel as code in a pickle."""

import gc
import itertools
import pickle
import threading
import weakref

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import _pickling
from dataset_serialization._tensorflow import callbacks
from tests import support
from tests.pickling.test_pickling import PicklingCase
from tests.support import D, generated, values


def mapped(dataset, function, call=tf.numpy_function):
    return dataset.map(lambda x: tf.reshape(call(function, [x], tf.int64), []))


def two_passes(data):
    dataset = pickle.loads(data)
    return [values(dataset.take(30)) for _ in range(2)]


def counting_from(start):
    def count():
        number = start
        while True:
            yield number
            number += 1

    return generated(count)


def with_inner_lambda(x):
    return tf.py_function(lambda value: int(value) * 2, [x], tf.int64)


def with_inner_function(x):
    offset = 3

    def collatz(number):
        steps = 0
        while number > 1:
            number, steps = (3 * number + 1 if number % 2 else number // 2), steps + 1
        return np.int64(steps + offset)

    return tf.numpy_function(collatz, [x], tf.int64)


def with_inner_generator(x):
    def count(stop):
        yield from range(stop)

    return D.from_generator(count, output_signature=support.INT, args=[x]).concatenate(generated(lambda: range(2)))


class CarriedCodeTest(PicklingCase):
    def setUp(self):
        super().setUp()
        ds.enable_pickling(carry_code=True)

    @parameterized.named_parameters(
        ("endless", lambda: counting_from(5)),
        ("arguments", lambda: D.from_generator(range, output_signature=support.INT, args=[3, 9])),
        ("older_signature", lambda: D.from_generator(lambda: [(1, "a")], (tf.int64, tf.string))),
        ("py_function", lambda: mapped(D.range(9).repeat(), lambda x: x * x, tf.py_function)),
        ("nested", lambda: D.range(3).flat_map(lambda n: D.from_generator(range, tf.int64, [], args=[n]))),
        ("lambda_in_a_mapped_function", lambda: D.range(9).repeat().map(with_inner_lambda)),
        ("function_in_a_mapped_function", lambda: D.range(9).repeat().map(with_inner_function)),
        ("generator_in_a_mapped_function", lambda: D.range(4).repeat().flat_map(with_inner_generator)),
        ("over_a_dataset", lambda: generated(lambda inner=counting_from(2): inner)),  # noqa: B008
    )
    def test_stays_lazy_in_another_process(self, build):
        dataset = build()
        self.assertEqual(support.elsewhere(two_passes, pickle.dumps(dataset)), [values(dataset.take(30))] * 2)

    def test_shuffle_before_python_is_not_frozen(self):
        first, second = support.elsewhere(two_passes, pickle.dumps(mapped(D.range(30).shuffle(30), np.negative)))
        self.assertCountEqual(first, range(-29, 1))
        self.assertNotEqual(first, second)

    def test_functions_keep_what_they_share(self):
        seen = []
        noted = mapped(D.range(4), lambda x: seen.append(x) or x)
        dataset = mapped(noted.batch(4).unbatch(), lambda _: np.int64(len(seen)))
        self.assertEqual(values(pickle.loads(pickle.dumps(dataset))), [4] * 4)
        self.assertEmpty(seen)

    def test_only_the_function_that_cannot_be_pickled_is_recorded(self):
        lock = threading.Lock()
        dataset = D.zip((mapped(D.range(3), lambda x: x + lock.locked()).repeat(), counting_from(0)))
        with self.assertWarnsRegex(ds.RecordedStageWarning, r"cannot be pickled \(TypeError.*lock"):
            data = pickle.dumps(dataset)
        self.assertEqual(two_passes(data)[0], [(n % 3, n) for n in range(30)])

    def test_variable_of_both_python_and_a_stage_is_not_split(self):
        count = tf.Variable(0, dtype=tf.int64)
        dataset = mapped(D.range(3).map(lambda _: count.assign_add(1)).batch(3).unbatch(), lambda _: count.numpy())
        with self.assertWarnsRegex(ds.RecordedStageWarning, "would become two"):
            self.assertEqual(values(pickle.loads(pickle.dumps(dataset))), [3, 3, 3])

    def test_function_that_refers_to_its_dataset(self):
        dataset = generated(lambda: range(len(dataset.element_spec.shape) + 2))
        with self.assertWarnsRegex(ds.RecordedStageWarning, "part of"):
            self.assertEqual(values(pickle.loads(pickle.dumps(dataset))), [0, 1])

    def test_filled_cache_keeps_its_values(self):
        cached = mapped(D.range(5), lambda _: np.random.randint(10**9)).cache()
        expected = values(cached)
        with self.assertWarns(ds.RecordedStageWarning):
            self.assertEqual(values(pickle.loads(pickle.dumps(cached))), expected)

    def test_copy_can_be_pickled_again_or_recorded(self):
        middle = pickle.loads(pickle.dumps(counting_from(1))).skip(1)
        self.assertEqual(two_passes(pickle.dumps(middle))[0], list(range(2, 32)))
        self.assertEqual(values(support.round_trip(middle.take(2))), [2, 3])

    def test_functions_live_as_long_as_an_iterator(self):
        dataset = pickle.loads(pickle.dumps(counting_from(1)))
        functions = [weakref.ref(callbacks.behind(token)) for token in dataset._pipeline.callbacks]
        iterator = iter(support.opaque(dataset))
        del dataset
        gc.collect()
        self.assertEqual(values(itertools.islice(iterator, 2)), [1, 2])
        del iterator
        gc.collect()
        self.assertEqual([function() for function in functions], [None] * 3)

    def test_readers_of_blobs_refuse_the_inner_blob(self):
        _, (blob, *rest) = counting_from(0).__reduce_ex__(4)
        for read in (
            lambda: ds.deserialize_dataset(blob, allow=["PyFunc"]),
            lambda: _pickling.unpickle_dataset(blob, *rest[:2]),
        ):
            self.assertRaisesRegex(ds.NotAllowedError, "calls Python", read)

    def test_another_version_of_python_is_refused(self):
        load, arguments = counting_from(0).__reduce_ex__(4)
        self.assertRaisesRegex(ds.SerializationError, "code of cpython 2.7", load, *arguments[:-1], "cpython 2.7")

    def test_messages_name_the_option(self):
        ds.enable_pickling(max_recorded_elements=5)
        with self.assertWarnsRegex(ds.RecordedStageWarning, "carry_code=True"):
            self.assertRaisesRegex(ds.SizeLimitError, "carry_code=True", pickle.dumps, counting_from(0))
        self.assertRaisesRegex(
            ds.SerializationError, "never ends.*carry_code=True", pickle.dumps, mapped(D.range(2).repeat(), abs)
        )
        self.assertRaises(TypeError, ds.serialize_dataset, D.range(1), carry_code=True)


if __name__ == "__main__":
    absltest.main()
