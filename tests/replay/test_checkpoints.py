"""An iterator of a seeded copy resumes exactly in another process."""

import itertools

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from tests import support
from tests.replay.support import AUTOTUNE, D, images, noisy

STOPS = (0, 2, 3, 7)
STEPS = 14


def files(folder):
    for number in range(5):
        (folder / f"{number}.txt").write_text(f"{number}\n{number + 10}\n")
    return D.list_files(str(folder / "*.txt"))


def parsed(text):
    return noisy(tf.strings.to_number(text, tf.int64))


def with_layers(_):
    layers = [tf.keras.layers.RandomFlip(), tf.keras.layers.RandomContrast(0.5), tf.keras.layers.Dense(1)]
    model = tf.keras.Sequential([tf.keras.Input([4, 4, 3]), *layers])
    return images().shuffle(4).repeat().batch(2).map(lambda batch: model(batch, training=True))


def large_rows(count):
    return D.from_tensor_slices(np.arange(count, dtype=np.int64)[:, None] + np.zeros(2048, np.int64))


PIPELINES = {
    "training": lambda _: D.range(9).shuffle(5).repeat().map(noisy, AUTOTUNE).batch(2).prefetch(2),
    "short_batches": lambda _: D.range(8).shuffle(5).map(noisy).batch(3).repeat(),
    "no_repeat": lambda _: D.range(40).shuffle(5).map(noisy),
    "seeded_filter": lambda _: D.range(6).filter(lambda _: tf.random.uniform([], seed=1) < 0.7).repeat(),
    "recorded": lambda _: (
        support.generated([[1], [2, 3], [4]], tf.TensorSpec([None], tf.int64)).shuffle(2).map(noisy).repeat()
    ),
    "embedded_files": lambda folder: files(folder).interleave(tf.data.TextLineDataset, 2).map(parsed).repeat().batch(3),
    "shuffled_lines": lambda folder: files(folder).flat_map(tf.data.TextLineDataset).shuffle(3).repeat().map(parsed),
    "keras": with_layers,
    "mapped_rows": lambda _: large_rows(5).shuffle(5).repeat().map(lambda row: noisy(row[0])).batch(2),
}


def rest(iterator, count):
    return [support.exact(element) for element in itertools.islice(iterator, count)]


def resumed(path, options, checkpoints):
    results = []
    for stop, checkpoint in zip(STOPS, checkpoints, strict=True):
        iterator = iter(ds.load_dataset(path, **options))
        tf.train.Checkpoint(iterator=iterator).read(checkpoint).assert_consumed()
        results.append(rest(iterator, STEPS - stop))
    return results


class CheckpointTest(support.TestCase):
    @parameterized.parameters(*PIPELINES)
    def test_resumes_in_another_process(self, name):
        folder = self.folder()
        path = folder / "blob.zip"
        path.write_bytes(support.write(PIPELINES[name](folder), embed_files=True))
        for text in folder.glob("*.txt"):
            text.unlink()
        options = {"seed": 5, "shard": (1, 2), "skip": 1, "mmap": True}
        dataset = ds.load_dataset(path, **options)
        iter(dataset)  # So the checkpoints are of the second pass, and the new process is at its first.
        iterator, elements, checkpoints = iter(dataset), [], []
        for stop in STOPS:
            elements += rest(iterator, stop - len(elements))
            checkpoints.append(tf.train.Checkpoint(iterator=iterator).write(str(folder / f"at_{stop}")))
        elements += rest(iterator, STEPS - len(elements))
        self.assertLen(elements, STEPS)
        self.assertEqual(support.elsewhere(resumed, path, options, checkpoints), [elements[stop:] for stop in STOPS])

    def test_mapped_shuffle_holds_row_numbers(self):
        folder = self.folder()
        ds.save_dataset(large_rows(1000).shuffle(1000).repeat().map(lambda row: noisy(row[0])), folder / "blob.zip")
        iterator = iter(ds.load_dataset(folder / "blob.zip", seed=1, mmap=True))
        next(iterator)
        tf.train.Checkpoint(iterator=iterator).write(str(folder / "state"))
        size = sum(path.stat().st_size for path in folder.glob("state*"))
        self.assertLess(size, 2**20)  # One block of rows, of 16 MB.

    @parameterized.product(batched=[False, True], mmap=[False, True])
    def test_checkpoint_of_other_options_is_refused(self, batched, mmap):
        folder, rows = self.folder(), large_rows(40).shuffle(9).repeat()
        ds.save_dataset(rows.batch(2) if batched else rows, folder / "blob.zip")
        options = {"seed": 1, "shard": (0, 2), "skip": 1, "mmap": mmap}

        def checkpoint(**changes):
            dataset = ds.load_dataset(folder / "blob.zip", **options | changes)
            return tf.train.Checkpoint(iterator=iter(dataset.take(900).prefetch(1)))

        written = checkpoint()
        next(written.iterator)
        path = written.write(str(folder / "state"))
        checkpoint().read(path)
        for changes in {"seed": 2}, {"shard": (0, 3)}, {"shard": (1, 2)}, {"shard": None}, {"skip": 2}:
            with self.assertRaises(tf.errors.OpError):
                checkpoint(**changes).read(path)

    def test_state_outside_the_iterator_is_refused(self):
        calls = tf.Variable(0)
        blob = support.write(D.range(5).map(lambda _: calls.assign_add(1)).shuffle(2).repeat())
        iterator = iter(ds.deserialize_dataset(blob, seed=1))
        next(iterator)
        with self.assertRaisesRegex(tf.errors.FailedPreconditionError, "stateful"):
            tf.train.Checkpoint(iterator=iterator).write(str(self.folder() / "state"))


if __name__ == "__main__":
    absltest.main()
