"""Recordings that go to the disk as they run, and the temporary files that they leave."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import tempfile
import tracemalloc
import warnings
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._io import file_io, temporary
from dataset_serialization._rows import spooling
from tests import support
from tests.store.processes import Child
from tests.support import D, values


class Interrupt(BaseException):
    """As Ctrl-C, which would end the test run."""


def mixed(count=700):
    """More columns than get a file each."""
    return D.range(count).map(
        lambda x: (tf.as_string(x, width=40), tf.range(x % 9), x > 4, *(tf.fill([20], x + i) for i in range(5)))
    )


def small_spools(test):
    test.enter_context(mock.patch.multiple(spooling, MEMORY_BYTES=2000, _MOST_FILES=5))


def die_while_saving_and_reading(path, blob, scratch):
    tempfile.tempdir = scratch
    with_files = ds.deserialize_dataset(blob)
    with mock.patch.object(os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL)):
        ds.save_dataset(with_files, path)


class StreamingTest(support.TestCase):
    @parameterized.parameters(None, "deflate")
    def test_gives_the_bytes_of_a_recording_in_memory(self, compression):
        small_spools(self)
        dataset, path = mixed(), self.folder() / "blob"
        ds.save_dataset(dataset, path, record="all", compression=compression)
        self.assertEqual(path.read_bytes(), ds.serialize_dataset(dataset, record="all", compression=compression))
        self.assertEqual(values(ds.load_dataset(path).skip(690)), values(dataset.skip(690)))
        self.assertEqual(os.listdir(path.parent), ["blob"])

    def test_memory_stays_small_when_strings_grow(self):
        def text(x):
            length = tf.where(x < 300, x, tf.where(x % 3 == 0, tf.constant(2**22, tf.int64), 300 * x))
            return tf.strings.substr(long, x, length), tf.as_string([x, -x]), tf.bitcast(tf.cast(x, tf.int8), tf.qint8)

        long = tf.constant(np.random.default_rng(0).bytes(2**23))
        dataset, path = D.range(450).map(text), self.folder() / "blob"
        gc.disable()  # Nothing may wait for the garbage collector.
        self.addCleanup(gc.enable)
        tracemalloc.start()
        ds.save_dataset(dataset, path, record="all")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        self.assertLess(peak, 2**26)  # Of 210 MiB.
        for sent, received in zip(dataset, ds.load_dataset(path, mmap=True), strict=True):
            self.assertTrue(support.exact(sent) == support.exact(received))

    @parameterized.parameters((tf.qint16, 1), (tf.quint16, 0), (tf.qint32, 1), (tf.int8, 7), (tf.int8, 8))
    def test_any_leaf_may_stand_beside_long_strings(self, dtype, rank):
        def element(x):
            leaf = tf.bitcast(tf.cast(tf.fill([1] * rank, x), f"int{8 * dtype.size}"), dtype)
            return leaf, tf.strings.substr(long, x, x % 2 * 2**17), tf.fill([2, 1], tf.as_string(x))

        long = tf.constant(np.random.default_rng(0).bytes(2**18))
        dataset = D.range(250).map(element)
        copy = ds.deserialize_dataset(ds.serialize_dataset(dataset, record="all"))
        self.assertTrue(list(map(support.exact, copy)) == list(map(support.exact, dataset)))

    def test_largest_column_is_written_once_and_not_held(self):
        rows = support.generated(lambda: (np.full(2**16, row) for row in range(200)), tf.TensorSpec([2**16], tf.int64))
        (path := self.folder() / "blob").touch(0o600)
        with mock.patch.object(temporary, "create_file", wraps=temporary.create_file) as create_file:
            tracemalloc.start()
            with self.assertWarns(ds.RecordedStageWarning):
                ds.save_dataset(rows.batch(2), path)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        self.assertLess(peak, path.stat().st_size / 3)
        self.assertEqual((create_file.call_count, path.stat().st_mode & 0o777), (1, 0o600))
        self.assertEqual(values(ds.load_dataset(path, mmap=True).skip(99).map(lambda x: x[:, -1])), [[198, 199]])

    def test_failure_leaves_the_old_file_and_nothing_else(self):
        def failing():
            yield from range(2000)
            raise KeyError("late")

        small_spools(self)
        (path := self.folder() / "blob").write_text("old")
        self.assertRaises(KeyError, ds.save_dataset, support.generated(failing), path, record="all")
        self.assertEqual((os.listdir(path.parent), path.read_text()), (["blob"], "old"))

    def test_interrupt_at_any_moment_leaves_one_whole_file(self):
        (path := self.folder() / "blob").write_text("old")
        # An interrupt may land inside a finalizer, or before an open file has an owner.
        self.enter_context(mock.patch.object(sys, "unraisablehook"))
        self.enter_context(warnings.catch_warnings(action="ignore", category=ResourceWarning))
        for moment in itertools.count():
            moments = itertools.count()

            def profile(frame, event, argument, moment=moment, moments=moments):
                if event in ("call", "c_return") and next(moments) == moment:
                    raise Interrupt

            with contextlib.suppress(Interrupt):
                sys.setprofile(profile)
                try:
                    file_io.write_atomically(path, [b"n", b"ew"], sync=False)
                finally:
                    sys.setprofile(None)
            self.assertEqual(os.listdir(path.parent), ["blob"], moment)
            self.assertIn(path.read_text(), ("old", "new"))
            if next(moments) <= moment:
                break

    def test_limit_that_the_cardinality_shows_is_refused_at_once(self):
        failing = D.range(10**6).map(lambda x: tf.debugging.check_numerics(tf.ones([10**4]) / 0, "ran"))
        with self.assertRaisesRegex(ds.SizeLimitError, "max_serialized_size_bytes.*None"):
            ds.save_dataset(failing, self.folder() / "blob", record="all")

    def test_pipe_is_written_to(self):
        os.mkfifo(path := self.folder() / "pipe")
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
            ds.save_dataset(D.range(3), path)
            self.assertEqual((path.is_fifo(), values(ds.deserialize_dataset(pipe.read()))), (True, [0, 1, 2]))

    def test_file_url_keeps_the_mode(self):
        (path := self.folder() / "blob").touch(0o600)
        ds.save_dataset(D.range(3), f"file://{path}")
        self.assertEqual(path.stat().st_mode & 0o777, 0o600)


class LitterTest(support.TestCase):
    def test_killed_process_is_cleaned_up_after_and_a_live_one_is_not(self):
        folder, scratch = self.folder(), self.folder()
        (lines := self.folder() / "lines").write_text("a\n")
        blob = ds.serialize_dataset(tf.data.TextLineDataset(str(lines)), embed_files=True)
        with self.assertRaisesRegex(AssertionError, f"status {-signal.SIGKILL}"):
            Child(die_while_saving_and_reading, folder / "other", blob, str(scratch)).result()
        self.assertLen(litter := [*folder.iterdir(), *scratch.iterdir()], 2)
        self.enter_context(mock.patch.object(temporary, "_SWEEP_COST_RATIO", 0))
        with file_io.replacing(folder / "live") as live, live.new_spool():
            with mock.patch.object(tempfile, "tempdir", str(scratch)):
                ds.save_dataset(ds.deserialize_dataset(blob), folder / "blob")
            self.assertEmpty([path for path in litter if path.exists()])
            self.assertLen(os.listdir(folder), 2)


if __name__ == "__main__":
    absltest.main()
