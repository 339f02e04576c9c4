"""`shard_by="source"` gives every example to one worker, and cuts as early as that allows."""

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from tests import support
from tests.replay.support import D, batch_size, draw, flat, load, one_pass

WORKERS = 3


def shares(dataset, seeds=(1, 2, None), **options):
    """Returns each worker's pass. By default each has another seed, and one has none."""
    blob = dataset if isinstance(dataset, bytes) else support.write(dataset)
    options |= {"shard_by": "source", "allow": ("read_files", "write_files")}
    return [one_pass(load(blob, seed=seed, shard=(index, len(seeds)), **options)) for index, seed in enumerate(seeds)]


def numbers_in(path):
    return tf.data.TextLineDataset(path).map(lambda line: tf.strings.to_number(line, tf.int64))


def counted():
    count = tf.Variable(0, dtype=tf.int64)
    return D.range(12).map(lambda x: x * 100 + count.assign_add(1))


BEFORE_ALL_RANDOMNESS = {
    "shuffle": lambda: D.range(20).shuffle(20).repeat(2).batch(3),
    "filter_and_cache": lambda: D.range(20).filter(lambda x: x % 3 > 0).cache().shuffle(9).ignore_errors(),
    "packing": lambda: D.range(7).shuffle(7).map(lambda x: tf.range(x) + 10 * x).unbatch().batch(4),
    "buckets": lambda: D.range(20).shuffle(5).group_by_window(lambda x: x % 2, lambda _, group: group.batch(3), 3),
    "mixture": lambda: D.sample_from_datasets([D.range(9).shuffle(9), D.range(10, 17)], [0.7, 0.3]).batch(2),
    "concatenation": lambda: D.range(5).concatenate(D.range(10, 17)).shuffle(4),
    "split": lambda: D.range(30).shuffle(30, seed=1, reshuffle_each_iteration=False).take(14).shuffle(14),
    "split_by_a_seeded_op": lambda: D.range(30).filter(lambda _: draw(seed=1) % 2 > 0).shuffle(9),
    "running_total": lambda: D.range(12).scan(np.int64(0), lambda total, x: (total + x, total)).shuffle(5),
    "variable": counted,
    "unique": lambda: D.range(20).map(lambda x: x // 4).unique(),
    "asserted_size": lambda: D.range(4).flat_map(D.range).apply(tf.data.experimental.assert_cardinality(6)).shuffle(3),
    "one_element": lambda: D.from_tensors(np.arange(10)).unbatch().shuffle(10),
}
SAME_ELEMENTS = {
    "sequences": lambda: D.range(20).batch(3).shuffle(4),
    "sequences_across_episodes": lambda: D.range(5).flat_map(lambda x: D.range(10 * x, 10 * x + 3)).batch(2),
    "windows": lambda: D.range(9).window(3, 1).flat_map(lambda window: window.batch(3)).shuffle(3),
    "enumerated": lambda: D.range(50, 60).enumerate().shuffle(5),
    "images_and_labels": lambda: D.zip((D.range(9).map(tf.square), D.range(10, 19))).shuffle(9),
    "unlike_branches": lambda: D.zip((D.range(20).filter(lambda x: x % 3 > 0), D.range(9))),
    "finite_choices": lambda: D.choose_from_datasets([D.range(9), D.range(10, 19)], D.range(2).repeat(4)),
    "mixture_that_stops": lambda: D.sample_from_datasets([D.range(3), D.range(10, 30)], stop_on_empty_dataset=True),
}


class SourceShardsTest(support.TestCase):
    def write_files(self, count, lines=4):
        folder = self.folder()
        for number in range(count):
            (folder / f"{number}.txt").write_text("".join(f"{100 * number + line}\n" for line in range(lines)))
        return sorted(map(str, folder.iterdir()))

    @parameterized.named_parameters(*BEFORE_ALL_RANDOMNESS.items())
    def test_every_example_comes_once_whatever_the_seeds(self, build):
        blob = support.write(build())
        each = shares(blob)
        self.assertCountEqual(flat(each), flat(one_pass(load(blob))))
        self.assertGreater(sum(map(bool, each)), 1)

    @parameterized.named_parameters(*SAME_ELEMENTS.items())
    def test_what_belongs_together_stays_together(self, build):
        blob = support.write(build())
        self.assertCountEqual([element for share in shares(blob) for element in share], one_pass(load(blob)))

    def test_each_worker_reads_only_its_files(self):
        paths = self.write_files(6)
        for dataset in (
            D.list_files(paths).interleave(numbers_in, 2).batch(3),
            numbers_in(paths).batch(3),
            tf.data.experimental.CsvDataset(paths, [tf.int64]).batch(3),
        ):
            each = shares(dataset)
            self.assertCountEqual(flat(each), [100 * number + line for number in range(6) for line in range(4)])
            self.assertEqual([len({value // 100 for value in flat(share)}) for share in each], [2] * WORKERS)

    def test_records_are_cut_if_files_are_few(self):
        paths = self.write_files(2, lines=6)
        for dataset in D.list_files(paths).interleave(numbers_in, 2).shuffle(4).batch(3), numbers_in(paths):
            each = shares(dataset)
            self.assertCountEqual(flat(each), [*range(6), *range(100, 106)])
            self.assertEqual([len(flat(share)) for share in each], [4] * WORKERS)
        sequences = numbers_in(paths).batch(4)
        self.assertEqual(shares(sequences), [[batch] for batch in one_pass(sequences)])

    def test_cut_after_a_reshuffle_needs_a_seed(self):
        blob = support.write(D.range(40).shuffle(40).map(tf.as_string).take(12).shuffle(12))
        with self.assertRaisesRegex(ValueError, "shard needs the same order .* shuffle has no seed"):
            shares(blob)
        for epochs in None, range(2, 4):
            whole = one_pass(load(blob, seed=5, epochs=epochs))
            self.assertCountEqual(flat(shares(blob, [5] * WORKERS, epochs=epochs)), whole)

    def test_cut_stays_after_a_cache_in_a_file(self):
        dataset = D.range(10).cache(str(self.folder() / "cache"))
        self.assertEqual(shares(dataset), [[0, 3, 6, 9], [1, 4, 7], [2, 5, 8]])

    @parameterized.parameters(None, 4)
    def test_workers_draw_other_values(self, seed):
        layer = tf.keras.layers.Dropout(0.5, seed=1)
        layer.build([40])
        rows = D.range(60).shuffle(60, seed=1)
        rows = rows.map(lambda x: (x // WORKERS, draw(seed=1), draw(), layer(tf.ones([40]), training=True)))
        mixture = D.sample_from_datasets([D.range(60).map(lambda _, n=n: n) for n in range(2)], seed=1)
        one, other, _ = shares(rows, [seed] * WORKERS)
        for mine, theirs in zip(zip(*one, strict=True), zip(*other, strict=True), strict=True):
            self.assertNotEqual(mine, theirs)
        one, other, _ = shares(mixture, [seed] * WORKERS)
        self.assertNotEqual(one, other)

    @parameterized.parameters(None, 4)
    def test_twin_branches_still_agree(self, seed):
        def branch():
            return D.range(12).shuffle(12, seed=2).map(lambda x: (x, draw(seed=3)))

        each = shares(D.zip((branch(), branch())), [seed] * WORKERS)
        self.assertCountEqual([one[0] for share in each for one, _ in share], range(12))
        self.assertEqual([one for share in each for one, _ in share], [other for share in each for _, other in share])

    @parameterized.parameters(True, False)
    def test_a_captured_dataset_is_not_cut(self, reshuffles):
        """Each example gets two partners from all the examples: the same two, or a random pair of its own."""
        examples = D.range(60).shuffle(60, seed=1, reshuffle_each_iteration=reshuffles)
        partners = examples.batch(2).take(1)
        pairs = examples.flat_map(lambda x: partners.map(lambda pair: tf.concat([[x], pair], 0)))
        each = [np.reshape(flat(share), (-1, 3)) for share in shares(pairs, seeds=(7, 7))]
        self.assertCountEqual(np.concatenate(each)[:, 0], range(60))
        for share in each:
            if reshuffles:
                self.assertEqual(set(share[:, 1:].ravel() % 2), {0, 1})
                self.assertGreater(len(np.unique(share[:, 1:], axis=0)), 20)
            else:
                self.assertEqual(np.unique(share[:, 1:], axis=0).tolist(), [next(iter(partners)).numpy().tolist()])

    def test_share_resumes_and_shows_its_size(self):
        path = self.folder() / "rows.zip"
        ds.save_dataset(D.from_tensor_slices(np.arange(4000).reshape(20, -1)).shuffle(20).batch(3), path)
        options = {"seed": 1, "epochs": 2, "shard": (1, 2), "shard_by": "source"}
        share = ds.load_dataset(path, **options)
        self.assertEqual((share.cardinality(), batch_size(share)), (8, 3))
        self.assertEqual(one_pass(ds.load_dataset(path, **options, skip=5, mmap=True)), one_pass(share)[5:])


if __name__ == "__main__":
    absltest.main()
