"""Measures the blob beside what TensorFlow offers: small blobs, large ones, iteration, memory and scaling."""

import argparse
import collections
import concurrent.futures
import functools
import multiprocessing
import os
import pathlib
import tempfile
import threading
import warnings
import zipfile
from collections.abc import Callable

import numpy as np
import psutil
import tensorflow as tf

import dataset_serialization as ds
from benchmarks.baselines import BASELINES
from benchmarks.measuring import medians, report, resident_megabytes, seconds

D = tf.data.Dataset
OURS = "dataset_serialization"
WAYS = {OURS: (ds.serialize_dataset, ds.deserialize_dataset), **BASELINES}
ROW_BYTES = 784 * 4


def images(rows: int) -> tf.data.Dataset:
    pixels = tf.random.stateless_uniform([rows, 784], [0, 0])
    source = D.from_tensor_slices((pixels, tf.range(rows) % 10))
    return source.shuffle(100, seed=1).batch(20).map(lambda x, y: (x * 2 - 1, y))


def drain(dataset: tf.data.Dataset) -> None:
    collections.deque(dataset, maxlen=0)


def race(dataset: tf.data.Dataset, names: list[str], rounds: int, calls: int) -> list[dict[str, float]]:
    """Returns the times to write, and those to read."""
    blobs = {name: WAYS[name][0](dataset) for name in names}
    writers = {name: functools.partial(WAYS[name][0], dataset) for name in names}
    readers = {name: functools.partial(WAYS[name][1], blobs[name]) for name in names}
    return [medians(works, rounds, calls) for works in (writers, readers)]


def small() -> None:
    for title, dataset in {"range(5).map": D.range(5).map(lambda x: x * 2), "one client": images(100)}.items():
        writes, reads = race(dataset, list(WAYS), rounds=7, calls=9)
        print(f"{title}: write / read")
        for name in WAYS:
            report(f"  {name}", f"{writes[name] * 1e3:.2f} ms / {reads[name] * 1e3:.2f} ms")
        ratios = (f"{times['saved_model'] / times[OURS]:.0f} x" for times in (writes, reads))
        report("  faster than saved_model", " / ".join(ratios), "at least 60 / 40")
    report("  blob / data", f"{len(ds.serialize_dataset(dataset)) / (100 * (ROW_BYTES + 4)):.3f}", "at most 1.05")


def large() -> None:
    dataset, memory = images(2**28 // ROW_BYTES), np.ones(2**28, np.uint8).data
    writes, reads = race(dataset, [OURS, "raw_graph"], rounds=5, calls=1)
    copy = medians({"copy": memory.tobytes}, rounds=5)["copy"]
    print("256 MiB: write / read")
    for name in writes:
        report(f"  {name}", f"{writes[name] * 1e3:.0f} ms / {reads[name] * 1e3:.0f} ms")
    ratios = (f"{times['raw_graph'] / times[OURS]:.1f} x" for times in (writes, reads))
    report("  faster than raw_graph", " / ".join(ratios), "at least 3 / 3")
    ratios = (f"{times[OURS] / copy:.2f}" for times in (writes, reads))
    report(f"  against one copy ({copy * 1e3:.0f} ms)", " / ".join(ratios), "goal 1 / 1")


def with_extra_memory(work: Callable[[], object]) -> tuple[float, float]:
    """Returns the seconds, and the most megabytes that the work added."""
    process, done, peaks = psutil.Process(), threading.Event(), [resident_megabytes()]

    def watch() -> None:
        while not done.wait(0.002):
            peaks.append(process.memory_info().rss / 1e6)

    watcher = threading.Thread(target=watch)
    watcher.start()
    taken = seconds(work)
    done.set()
    watcher.join()
    return taken, max(peaks) - peaks[0]


def huge() -> None:
    rows = int(2.25 * 2**30) // ROW_BYTES
    dataset = images(rows)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "huge.zip")
        taken, extra = with_extra_memory(lambda: ds.save_dataset(dataset, path))
        report("2.25 GiB: save_dataset", f"{taken:.1f} s")
        report("  extra memory / data", f"{extra * 1e6 / (rows * ROW_BYTES):.3f}", "at most 0.25")
        report("  load_dataset", f"{seconds(lambda: ds.load_dataset(path)):.1f} s")
        _, extra = with_extra_memory(functools.partial(ds.save_dataset, ds.load_dataset(path).repeat(), path))
        report("  extended and saved again: extra memory / data", f"{extra * 1e6 / (rows * ROW_BYTES):.3f}")
        zipfile.ZipFile(path).extractall(folder)
        plain = tf.saved_model.load(folder).dataset_fn()
        np.testing.assert_array_equal(next(iter(plain))[0], next(iter(dataset))[0])


def iteration() -> None:
    rows = np.random.default_rng(0).random((20_000, 64), np.float32)
    varying = [row[: 1 + index % 64] for index, row in enumerate(rows)]
    client = images(20_000)
    cases = {
        "restored": (client, client),
        "recorded": (
            D.from_generator(lambda: rows, output_signature=tf.TensorSpec([64])),
            D.from_tensor_slices(rows),
        ),
        "recorded, shapes that vary": (
            D.from_generator(lambda: varying, output_signature=tf.TensorSpec([None])),
            D.from_tensor_slices(tf.ragged.constant(varying)).map(lambda row: row),
        ),
    }
    for title, (sent, in_memory) in cases.items():
        both = {"restored": ds.deserialize_dataset(ds.serialize_dataset(sent)), "memory": in_memory}
        times = medians({name: functools.partial(drain, dataset) for name, dataset in both.items()}, rounds=5)
        report(f"iterating / in memory: {title}", f"{times['restored'] / times['memory']:.2f}", "at most 1.2")


def memory() -> None:
    keys = tf.range(1000, dtype=tf.int64)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, keys), -1)
    dataset = D.zip((images(100), D.range(5).map(table.lookup).cache()))
    marks = []
    for trip in range(1, 3001):
        restored = ds.deserialize_dataset(ds.serialize_dataset(dataset))
        if trip % 10 == 0:
            next(iter(restored))
        if trip in (300, 3000):
            marks.append(f"{resident_megabytes():.0f} MB")
    report("memory after 300 and 3,000 round trips", ", ".join(marks), "flat")


def scaling() -> None:
    def in_files(count: int) -> tf.data.Dataset:
        paths = [os.path.join(folder, f"{index}.txt") for index in range(count)]
        for path in paths:
            pathlib.Path(path).write_text("a line\n" * 100)
        return D.from_tensor_slices(paths).map(tf.io.read_file)

    def in_stages(count: int) -> tf.data.Dataset:
        dataset = D.range(5)
        for _ in range(count // 2):
            dataset = dataset.map(lambda x: x + 1).take(5)
        return dataset

    cases = {
        "bytes (64 MiB)": (lambda size: images(size // ROW_BYTES), 2**26),
        "recorded elements (2,000)": (
            lambda count: D.from_generator(lambda: range(count), output_signature=tf.TensorSpec([], tf.int64)),
            2000,
        ),
        "embedded files (1,000)": (in_files, 1000),
        "stages (50)": (in_stages, 50),
    }
    print("ten times the size: time to write / to read; extra memory for both")
    with tempfile.TemporaryDirectory() as folder:
        for title, (build, usual) in cases.items():
            datasets = [build(usual), build(10 * usual)]
            extra = " to ".join(f"{round_trip_megabytes(dataset):.0f} MB" for dataset in datasets)
            writing = growth(write_with_files, *datasets)
            reading = growth(ds.deserialize_dataset, *map(write_with_files, datasets))
            report(f"  {title}", f"{writing:.1f} x / {reading:.1f} x; {extra}", "about 10 x")


def write_with_files(dataset: tf.data.Dataset) -> bytes:
    return ds.serialize_dataset(dataset, embed_files=True)


def round_trip_megabytes(dataset: tf.data.Dataset) -> float:
    return with_extra_memory(lambda: ds.deserialize_dataset(write_with_files(dataset)))[1]


def growth(work: Callable[[object], object], usual: object, tenfold: object) -> float:
    """Times ten usual calls together, so that both sides meet as many garbage collections and busy moments."""

    def ten_calls() -> None:
        for _ in range(10):
            work(usual)

    times = medians({"usual": ten_calls, "tenfold": lambda: work(tenfold)}, rounds=3)
    return 10 * times["tenfold"] / times["usual"]


PARTS = {part.__name__: part for part in (small, large, huge, iteration, memory, scaling)}


def run(name: str) -> None:
    warnings.simplefilter("ignore", ds.RecordedStageWarning)
    PARTS[name]()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(PARTS), action="append")
    print(f"TensorFlow {tf.__version__}, {os.cpu_count()} cores", flush=True)
    # Each part has a new process, so that none finds memory that another has freed.
    for name in parser.parse_args().only or PARTS:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(run, name).result()


if __name__ == "__main__":
    main()
