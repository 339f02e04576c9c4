"""Whole pipelines, written here and read by another process."""

import shutil
import textwrap
import warnings

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from tests import pipelines, support
from tests.support import D

ALL = {**pipelines.LAZY, **pipelines.RECORDED, **pipelines.EMBEDDED}
UNSEEDED = ("unseeded", "fixed_shuffle", "cache_of_a_shuffle")


def leaves(dataset):
    def flatten(element):
        element = element.get_value() if isinstance(element, tf.experimental.Optional) else element
        flat = [leaf for leaf in tf.nest.flatten(element) if leaf is not None]
        return [leaves(leaf) if isinstance(leaf, D) else support.exact(leaf) for leaf in flat]

    return [flatten(element) for element in dataset.take(20)]


def observe_with_classes(blob):
    assert pipelines.Point  # The other process has imported the classes by now.
    return support.observe_blob(blob)


def written_elsewhere(factor):
    table = pipelines.static_table(tf.range(3, dtype=tf.int64), tf.range(3, dtype=tf.int64) * factor)
    scale = tf.Variable(factor, dtype=tf.int64, name="scale")
    return ds.serialize_dataset(D.range(3).map(table.lookup).map(lambda x: x * scale + factor).cache())


def written_twice(name):
    return [support.write(ALL[name](None)) for _ in range(2)]


class RoundTripTest(support.TestCase):
    @parameterized.parameters(*ALL)
    def test_arrives_in_another_process(self, name):
        folder = self.folder() / "sender"
        folder.mkdir()
        dataset = ALL[name](folder)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            blob = ds.serialize_dataset(dataset, embed_files=name in pipelines.EMBEDDED)
        sent = support.observe(dataset)
        shutil.rmtree(folder)
        self.assert_same(sent, support.elsewhere(observe_with_classes, blob))
        if name not in pipelines.EMBEDDED:
            was_recorded = any(warning.category is ds.RecordedStageWarning for warning in caught)
            self.assertEqual(was_recorded, name in pipelines.RECORDED)

    @parameterized.parameters(*ALL)
    def test_survives_being_written_again_and_plain_tensorflow(self, name):
        blob = support.write(ALL[name](self.folder()), embed_files=name in pipelines.EMBEDDED)
        again = ds.serialize_dataset(ds.deserialize_dataset(blob).prefetch(1), record="never", compression="deflate")
        expected = leaves(ds.deserialize_dataset(blob))
        self.assertEqual(leaves(ds.deserialize_dataset(again)), expected)
        self.assertEqual(leaves(support.load_with_plain_tensorflow(again, self.folder())), expected)

    @parameterized.parameters(
        *(name for name in {**pipelines.LAZY, **pipelines.RECORDED} if not any(word in name for word in UNSEEDED))
    )
    def test_same_pipeline_gives_same_bytes(self, name):
        self.assertLen({support.write(ALL[name](None)), *support.elsewhere(written_twice, name)}, 1)

    def test_opens_without_this_package(self):
        folder = self.folder()
        (folder / "words.txt").write_text("a\nb\n")
        lines = tf.data.TextLineDataset(str(folder / "words.txt"))
        dataset = D.zip({"line": lines, "row": D.from_tensor_slices(np.ones((2, 10_000)))})
        ds.save_dataset(dataset, folder / "blob.zip", embed_files=True)
        (folder / "words.txt").unlink()
        script = """
            import sys, zipfile
            sys.modules["dataset_serialization"] = None
            import tensorflow as tf
            zipfile.ZipFile("blob.zip").extractall("model")
            dataset = tf.saved_model.load("model").dataset_fn()
            print([(e["line"], e["row"].sum().item()) for e in dataset.as_numpy_iterator()])
        """
        result = support.python("-c", textwrap.dedent(script), cwd=folder)
        self.assertEqual(result.stdout.strip(), "[(b'a', 10000.0), (b'b', 10000.0)]", result.stderr)

    def test_restored_datasets_do_not_mix(self):
        blobs = [
            written_elsewhere(2),
            support.elsewhere(written_elsewhere, 10),
            support.elsewhere(written_elsewhere, 3),
        ]
        first, second, third = map(ds.deserialize_dataset, blobs)
        chained = first.concatenate(second).concatenate(third)
        expected = [2, 6, 10, 10, 110, 210, 3, 12, 21]
        self.assertEqual(support.values(chained), expected)
        self.assertEqual(support.values(support.round_trip(chained, record="never")), expected)

    def test_two_loads_are_independent(self):
        count = tf.Variable(0)
        blob = ds.serialize_dataset(D.range(2).map(lambda _: count.assign_add(1)))
        one, other = ds.deserialize_dataset(blob), ds.deserialize_dataset(blob)
        self.assertEqual(support.values(one.concatenate(one).concatenate(other)), [1, 2, 3, 4, 1, 2])
        self.assertEqual(int(count), 0)
        self.assertEqual(support.values(support.round_trip(one)), [5, 6])

    def test_random_pipeline_stays_random(self):
        restored = support.round_trip(D.range(30).shuffle(30).map(lambda x: (x, tf.random.uniform([]))))
        (order, noise), (other_order, other_noise) = (zip(*support.values(restored), strict=True) for _ in range(2))
        self.assertCountEqual(order, range(30))
        self.assertNotEqual(order, other_order)
        self.assertNotEqual(noise, other_noise)

    def test_seeded_reshuffle_starts_at_its_first_epoch(self):
        dataset = D.range(30).shuffle(30, seed=1)
        first = support.values(dataset)
        self.assertEqual(support.values(support.round_trip(dataset)), first)

    def test_hidden_unseeded_stream_warns(self):
        mixed = D.sample_from_datasets([D.range(5), D.range(5, 10)]).shuffle(3, seed=1)
        with self.assertWarnsRegex(UserWarning, "Pass seed="):
            self.assertCountEqual(support.values(support.round_trip(mixed)), range(10))

    @parameterized.parameters(lambda d: d, support.opaque)
    def test_shared_input_is_written_once(self, wrap):
        dataset = D.from_tensor_slices(np.arange(1000))
        for _ in range(8):
            dataset = dataset.take(400).concatenate(dataset.skip(400))
        blob = ds.serialize_dataset(wrap(dataset))
        self.assertLess(len(blob), 20_000)
        self.assertEqual(support.values(ds.deserialize_dataset(blob).take(3)), [0, 1, 2])

    def test_long_pipeline(self):
        dataset, empty = D.range(5000), D.range(0)
        for _ in range(600):
            dataset = dataset.skip(2).concatenate(empty)
        self.assertEqual(int(support.round_trip(dataset).cardinality()), 3800)

    def test_state_that_may_be_shared_behind_from_variant_is_refused(self):
        with self.assertRaisesRegex(ds.SerializationError, "whether two of its stages share it"):
            ds.serialize_dataset(support.opaque(pipelines.counter_variable_in_two_stages(None)))


class GraphModeTest(support.TestCase):
    def test_dataset_of_a_graph(self):
        with tf.Graph().as_default():
            table = pipelines.static_table(["a", "b"], [1, 2])
            rows = tf.compat.v1.data.Dataset.from_tensor_slices(["b", "a", "z"]).map(table.lookup).cache()
            numbers = tf.compat.v1.data.Dataset.from_generator(lambda: range(3), tf.int64, ())
            blob = support.write(D.zip((rows, numbers)))
        self.assertEqual(support.values(ds.deserialize_dataset(blob)), [(2, 0), (1, 1), (-1, 2)])

    def test_fixed_shuffle_of_a_graph_stays_in_step(self):
        with tf.Graph().as_default():
            rows = D.range(30).shuffle(30, reshuffle_each_iteration=False)
            blob = ds.serialize_dataset(D.zip((rows, rows.map(tf.negative))))
        self.assertEqual([a + b for a, b in support.values(ds.deserialize_dataset(blob))], [0] * 30)

    def test_variable_takes_its_value_from_the_default_session(self):
        with tf.Graph().as_default():
            scale = tf.Variable(1, dtype=tf.int64)
            dataset = D.range(3).map(lambda x: x * scale)
            with self.assertRaisesRegex(ds.SerializationError, "session.as_default"):
                ds.serialize_dataset(dataset)
            with tf.compat.v1.Session() as session:
                session.run(scale.assign(4))
                blob = ds.serialize_dataset(dataset)
        self.assertEqual(support.values(ds.deserialize_dataset(blob)), [0, 4, 8])

    def test_reading_into_a_graph(self):
        table = pipelines.static_table(tf.range(2, dtype=tf.int64), [5, 6])
        blob = ds.serialize_dataset(
            D.from_tensor_slices(np.arange(9000)).map(lambda x: {"y": table.lookup(x)}).batch(3)
        )
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            restored = ds.deserialize_dataset(blob)
            iterator = tf.compat.v1.data.make_initializable_iterator(restored)
            session.run(iterator.initializer)
            self.assertEqual(session.run(iterator.get_next())["y"].tolist(), [5, 6, -1])
            self.assertEqual(ds.serialize_dataset(restored), blob)

    def test_one_shot_iterator_in_a_graph(self):
        blob = ds.serialize_dataset(D.range(4, 9))
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            iterator = tf.compat.v1.data.make_one_shot_iterator(ds.deserialize_dataset(blob))
            self.assertEqual(session.run(iterator.get_next()), 4)

    def test_inside_a_function(self):
        blob = ds.serialize_dataset(D.range(5))
        total = tf.function(lambda: ds.deserialize_dataset(blob).reduce(np.int64(0), tf.add), autograph=False)
        self.assertEqual(int(total()), 10)
        with self.assertRaisesRegex(ds.SerializationError, "inside a tf.function"):
            tf.function(lambda: ds.serialize_dataset(D.range(3)), autograph=False)()


class ArgumentTest(support.TestCase):
    @parameterized.parameters(
        (TypeError, {"dataset": [1]}),
        (TypeError, {"max_serialized_size_bytes": "1"}),
        (TypeError, {"embed_files": "yes"}),
        (TypeError, {"record": True}),
        (ValueError, {"record": "some"}),
        (ValueError, {"compression": "gzip"}),
        (ValueError, {"max_recorded_elements": -1}),
    )
    def test_writer(self, error, arguments):
        with self.assertRaises(error):
            ds.serialize_dataset(**{"dataset": D.range(1), **arguments})

    @parameterized.parameters(
        (TypeError, {"serialized_bytes": "path"}),
        (TypeError, {"allow": "read_files"}),
        (TypeError, {"element_spec": tf.int64}),
        (ValueError, {"allow": ["read_file"]}),
    )
    def test_reader(self, error, arguments):
        with self.assertRaises(error):
            ds.deserialize_dataset(**{"serialized_bytes": ds.serialize_dataset(D.range(1)), **arguments})

    def test_size_limit_gives_the_size_the_limit_and_the_option(self):
        size = len(ds.serialize_dataset(D.range(3), None))
        self.assertLen(ds.serialize_dataset(D.range(3), size), size)
        with self.assertRaisesRegex(ds.SizeLimitError, f"{size} bytes.*max_serialized_size_bytes={size - 1}"):
            ds.serialize_dataset(D.range(3), size - 1)


if __name__ == "__main__":
    absltest.main()
