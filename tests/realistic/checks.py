"""Takes one realistic pipeline through every way of shipping and replaying it."""

import itertools
import pickle
from unittest import mock

import tensorflow as tf

import dataset_serialization as ds
from dataset_serialization import _pickled_datasets
from tests import support
from tests.replay.support import batch_size

MOST = 8


def first(elements, count=MOST):
    return [support.exact(element) for element in itertools.islice(elements, count)]


def resumed_elsewhere(path, options, checkpoint):
    """Returns a first pass, and what follows the checkpoint."""
    dataset = ds.load_dataset(path, **options)
    whole, iterator = first(dataset), iter(dataset)
    tf.train.Checkpoint(iterator=iterator).read(checkpoint).assert_consumed()
    return whole, first(iterator, MOST - 1)


class WaysTest(support.TestCase):
    def check_every_way(self, build):
        data, folder = self.folder(), self.folder()
        path = folder / "blob.zip"
        sender = build(data)
        ds.save_dataset(sender, path)
        options = {"read_from": data, "seed": 7}
        copy, seeded = ds.load_dataset(path, read_from=data), ds.load_dataset(path, **options)
        expected = first(seeded, 2 * MOST)
        self.assertGreater(len(expected), 3)
        for each in copy, seeded:
            self.assertEqual(each.element_spec, sender.element_spec)
            self.assertEqual((each.cardinality(), batch_size(each)), (sender.cardinality(), batch_size(sender)))
        self.check_round_trip(build, sender, copy)

        self.assertEqual(first(ds.load_dataset(path, **options, skip=2)), expected[2:][:MOST])
        self.assertEqual(first(ds.load_dataset(path, **options, mmap=True), 2 * MOST), expected)
        self.check_training_options(path, options, expected)
        options["shard"] = 1, 2
        shard = ds.load_dataset(path, **options)
        self.assertEqual(batch_size(shard), batch_size(sender))
        iterator = iter(shard)
        elements = first(iterator, 1)
        checkpoint = tf.train.Checkpoint(iterator=iterator).write(str(folder / "position"))
        self.assertEqual(elements + first(iterator, MOST - 1), expected[1::2])
        self.assertEqual(
            support.elsewhere(resumed_elsewhere, path, options, checkpoint), (expected[1::2], expected[3::2])
        )

        with mock.patch.object(_pickled_datasets, "_own_options", None):
            ds.enable_pickling()
            self.assertEqual(first(pickle.loads(pickle.dumps(seeded))), expected[:MOST])
        with ds.ClientStore(folder / "clients.store", "w", embed_files=True) as store:
            store["a"] = sender
            store.pin_round(1, ["a"], seed=3)
            cohort = first(store.cohort(1, ["a"], seed=3)["a"])
            self.assertLen(cohort, len(expected[:MOST]))
            self.assertEqual(first(store.round(1)["a"]), cohort)

    def check_training_options(self, path, options, expected):
        """Takes the start of the first pass. If that is all of it, the second pass is checked too."""
        epochs = 2 if len(expected) < 2 * MOST else 1
        if epochs == 2:
            expected = expected + first(ds.load_dataset(path, **options, epochs=range(1, 2)), 2 * MOST)
        part = ds.load_dataset(path, **options, epochs=epochs, start=2, shard=(1, 2), even_shards=True)
        self.assertEqual(first(part, len(expected[3::2]) + (epochs == 2)), expected[3::2])
        share = ds.load_dataset(path, **options, shard=(1, 2), shard_by="source")
        self.assertEqual((share.element_spec, batch_size(share)), (part.element_spec, batch_size(part)))
        self.assertNotEmpty(first(share, 1))

    def check_round_trip(self, build, sender, copy):
        """Unseeded values cannot be compared, so this builds the pipeline again under a global seed."""
        self.assertEqual(len(first(copy, 4)), len(first(sender, 4)))
        data = self.folder()
        tf.keras.utils.set_random_seed(5)
        try:
            # Parallel calls would hand a seeded op's values to whichever element comes first.
            with mock.patch("tests.realistic.pipelines.AUTOTUNE", 1):
                sender = build(data)
            copy = ds.deserialize_dataset(ds.serialize_dataset(sender), read_from=data)
            self.assertEqual(first(copy), first(sender))
        finally:
            tf.random.set_seed(None)
