"""`Rows.batches`."""

import functools
import hashlib
import itertools
import pickle
import tracemalloc

import hypothesis
import numpy as np
import scipy.stats
import tensorflow as tf
from absl.testing import absltest, parameterized
from hypothesis import strategies as st

import dataset_serialization as ds
from dataset_serialization._rows import batching
from tests import support
from tests.support import D


@functools.cache
def numbers(count):
    return ds.arrays.load_arrays(ds.serialize_dataset(D.from_tensor_slices(np.arange(count))))


def listed(batches):
    return [batch.tolist() for batch in batches]


def documented_order(count, seed, epoch):
    """The method of docs/formats/seeds.md, with no NumPy."""
    digests = [hashlib.shake_256(f"rows {seed} {epoch} {b}".encode()).digest(8 * 65536) for b in range(2)]
    stream = b"".join(digests)
    words = [int.from_bytes(stream[8 * row : 8 * row + 8], "little") for row in range(count)]
    return sorted(range(count), key=lambda row: (words[row] >> (count - 1).bit_length(), row))


class BatchesTest(support.TestCase):
    def test_the_order_of_a_seed_never_changes(self):
        self.assertEqual(
            listed(numbers(10).batches(4, seed=7, epochs=2)),
            [[9, 5, 0, 3], [8, 2, 6, 1], [4, 7], [4, 2, 6, 0], [3, 9, 8, 5], [7, 1]],
        )
        self.assertEqual(
            listed(numbers(10).batches(10, seed=-(2**70), epochs=range(1000, 1001))), [[8, 6, 1, 4, 2, 3, 9, 5, 0, 7]]
        )
        self.assertEqual(next(iter(numbers(70_000).batches(5, seed=0))).tolist(), [45828, 55521, 38769, 69973, 61079])

    @parameterized.parameters(1, 2, 256, 257, 70_000)
    def test_the_order_is_the_documented_one(self, count):
        self.assertEqual(
            listed(numbers(count).batches(count, seed=3, epochs=range(5, 6))), [documented_order(count, 3, 5)]
        )

    def test_every_order_is_as_likely(self):
        found = [tuple(batch) for batch in listed(numbers(4).batches(4, seed=0, epochs=4800))]
        counts = [found.count(order) for order in itertools.permutations(range(4))]
        self.assertGreater(scipy.stats.chisquare(counts).pvalue, 0.001)

    @support.seeded(150)
    @hypothesis.given(
        count=st.sampled_from([0, 1, 10]),
        size=st.integers(1, 12),
        seed=st.none() | st.integers(0, 3),
        first=st.integers(0, 3),
        epochs=st.integers(1, 3),
        start=st.integers(0, 12),
        workers=st.integers(1, 4),
        even=st.booleans(),
        drop=st.booleans(),
    )
    def test_options_choose_among_the_batches(self, count, size, seed, first, epochs, start, workers, even, drop):
        whole = []
        for epoch in range(first, first + epochs):
            order = list(range(count)) if seed is None else batching.shuffled_order(count, seed, epoch).tolist()
            whole += [order[at : at + size] for at in range(0, count, size) if at + size <= count or not drop]
        rest = whole[start:]
        rest = rest[: len(rest) // workers * workers] if even else rest
        options = {"seed": seed, "epochs": range(first, first + epochs), "start": start, "drop_remainder": drop}
        for index in range(workers):
            batches = numbers(count).batches(size, shard=(index, workers), even_shards=even, **options)
            next(iter(batches), None)  # A peek changes nothing.
            self.assertEqual((listed(batches), len(batches)), (rest[index::workers], len(rest[index::workers])))

    @parameterized.parameters(None, 1)
    def test_a_batch_is_what_a_list_of_indices_gives(self, seed):
        dataset = D.range(5).map(lambda n: (n, {"word": tf.as_string(n), "x": tf.range(n), "r": tf.ragged.range([n])}))
        rows = ds.arrays.load_arrays(ds.serialize_dataset(dataset, record="all"))
        for batch in rows.batches(2, seed=seed):
            self.assertEqual(repr(batch), repr(rows[batch[0].tolist()]))
            self.assertFalse(batch[0].flags.writeable)

    def test_a_late_start_costs_nothing(self):
        late = numbers(10).batches(5, seed=1, epochs=10**12, start=2 * 10**12 - 2)
        self.assertEqual(listed(late), listed(numbers(10).batches(5, seed=1, epochs=range(10**12 - 1, 10**12))))

    def test_takes_little_memory(self):
        batches = numbers(10**6).batches(4096, seed=0, epochs=2)
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        self.assertEqual(sum(map(len, batches)), 2 * 10**6)
        self.assertLess(tracemalloc.get_traced_memory()[1], 12 * 10**6)

    def test_pickles_by_public_names(self):
        batches = numbers(10).batches(3, seed=2, epochs=2, start=tf.Variable(1), shard=(np.int32(1), 2))
        self.assertNotIn(b"batching", pickle.dumps(batches))
        self.assertEqual(listed(pickle.loads(pickle.dumps(batches))), listed(batches))

    @parameterized.parameters(
        (ValueError, "batch_size", 0),
        (TypeError, "batch_size", 2.0),
        (TypeError, "seed", "7"),
        (TypeError, "seed", True),
        (ValueError, "epochs", 0),
        (ValueError, "epochs", range(3, 3)),
        (ValueError, "epochs", range(0, 4, 2)),
        (ValueError, "epochs", range(-1, 2)),
        (TypeError, "epochs", [0, 1]),
        (TypeError, "epochs", None),
        (ValueError, "start", -1),
        (ValueError, "shard", (4, 1)),
        (TypeError, "shard", 1),
        (TypeError, "even_shards", 1),
        (TypeError, "drop_remainder", "no"),
    )
    def test_a_bad_argument_is_named(self, error, name, value):
        self.assertRaisesRegex(error, name, numbers(10).batches, **{"batch_size": 2, name: value})


if __name__ == "__main__":
    absltest.main()
