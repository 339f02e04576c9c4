"""Rows larger than memory, beside `Dataset.save`, TFRecord and Grain: `python -m benchmarks.large_speed [KIND ...]`.

The kinds are `rows`, `strings`, `opening` and `batches`.
"""

import collections
import functools
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import threading
import tracemalloc
from collections.abc import Callable, Iterable

import grain
import numpy as np
import psutil
import tensorflow as tf
from array_record.python import array_record_module

import dataset_serialization as ds
from benchmarks.measuring import medians, report

ROW_BYTES, BATCH, POOL = 12 * 2**10, 64, 1024
COUNT = 2**30 // ROW_BYTES
SMALL_COUNT, SMALL_BATCH = 10**6, 256
ROUNDS = 2


def source(kind: str) -> tuple[list[bytes], tf.data.Dataset]:
    """A few rows in turn, so that making them costs next to nothing."""
    draw = np.random.default_rng(0)
    sizes = [ROW_BYTES] * POOL if kind == "rows" else draw.integers(1, 2 * ROW_BYTES, POOL).tolist()
    pool = list(map(draw.bytes, sizes))
    rows = np.frombuffer(b"".join(pool), np.uint8).reshape(POOL, -1) if kind == "rows" else pool
    return pool, tf.data.Dataset.from_tensor_slices(rows).repeat().take(COUNT)


def writers(kind: str, folder: pathlib.Path) -> dict[str, Callable[[], None]]:
    pool, dataset = source(kind)

    def records(writer: object) -> None:
        for row in range(COUNT):
            writer.write(pool[row % POOL])
        writer.close()

    def synced(name: str, write: Callable[[str], object]) -> Callable[[], None]:
        def work() -> None:
            path = folder / name
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            write(str(path))
            for written in path.rglob("*") if path.is_dir() else [path]:
                os.fsync(descriptor := os.open(written, os.O_RDONLY))
                os.close(descriptor)

        return work

    ways = {
        "this package": lambda path: ds.save_dataset(dataset, path, record="all"),
        "Dataset.save": dataset.save,
        "TFRecord": lambda path: records(tf.io.TFRecordWriter(path)),
        "Grain": lambda path: records(array_record_module.ArrayRecordWriter(path, "group_size:1,uncompressed")),
        "a plain write": lambda path: records(open(path, "wb", 2**20)),  # noqa: SIM115
    }
    return {name: synced(name, write) for name, write in ways.items()}


def readers(kind: str, folder: pathlib.Path, shuffled: bool) -> dict[str, Callable[[], None]]:
    def one_pass(open_dataset: Callable[[], tf.data.Dataset]) -> Callable[[], None]:
        def work() -> None:
            dataset = open_dataset().shuffle(COUNT) if shuffled else open_dataset()
            assert sum(len(batch) for batch in dataset.batch(BATCH)) == COUNT

        return work

    def with_grain() -> None:
        dataset = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(str(folder / "Grain")))
        dataset = dataset.shuffle(0) if shuffled else dataset
        dataset = dataset.map(lambda row: np.frombuffer(row, np.uint8)) if kind == "rows" else dataset
        batches = dataset.batch(BATCH, batch_fn=np.stack if kind == "rows" else list)
        # On a warm cache, Grain is fastest with no threads.
        assert sum(map(len, batches.to_iter_dataset(grain.ReadOptions(0, 0)))) == COUNT

    def from_records() -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(str(folder / "TFRecord"))
        return records.map(lambda row: tf.io.decode_raw(row, tf.uint8)) if kind == "rows" else records

    return {
        "this package": one_pass(lambda: ds.load_dataset(folder / "this package", mmap=True, verify=False)),
        "with verify": one_pass(lambda: ds.load_dataset(folder / "this package", mmap=True)),
        "Dataset.load": one_pass(lambda: tf.data.Dataset.load(str(folder / "Dataset.save"))),
        "TFRecord": one_pass(from_records),
        "Grain": with_grain,
    }


def extra_private_megabytes(work: Callable[[], None]) -> float:
    def private() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    before = peak = private()
    (thread := threading.Thread(target=work)).start()
    while thread.is_alive():
        peak = max(peak, private())
        thread.join(0.005)
    return (peak - before) / 1e6


def compare(what: str, works: dict[str, Callable[[], None]], memory: float, against: str, target: str) -> None:
    times = medians(works, ROUNDS)
    report(what, f"{times[against] / times['this package']:.1f} times faster than {against}", target)
    for name, seconds in times.items():
        report(f"  {name}", f"{seconds:.2f} s")
    report("  extra private memory", f"{memory:.0f} MB", "under 200")


def measure(kind: str, folder: pathlib.Path) -> None:
    writing, plain, shuffled = writers(kind, folder), readers(kind, folder, False), readers(kind, folder, True)
    # First, as memory that the others have freed would hide it.
    memory = [extra_private_megabytes(works["this package"]) for works in (writing, plain, shuffled)]
    targets = ("at least 2", "at least 4") if kind == "rows" else ("at least 1", "at least 1")
    compare(f"{kind}: recording", writing, memory[0], "Dataset.save", "at least 1")
    compare(f"{kind}: a pass", plain, memory[1], "Dataset.load", targets[0])
    compare(f"{kind}: a shuffled pass", shuffled, memory[2], "Grain", targets[1])


def opening(folder: pathlib.Path) -> None:
    ds.save_dataset(source("rows")[1], folder / "rows", record="all")
    one_row = f"from dataset_serialization import arrays; arrays.load_arrays({str(folder / 'rows')!r}, verify=False)[9]"
    scripts = {"one row": one_row, "tensorflow": "import tensorflow"}
    run = lambda script: subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)  # noqa: E731
    times = medians({name: lambda script=script: run(script) for name, script in scripts.items()}, 5)
    report("import, load_arrays and one row", f"{times['one row']:.3f} s")
    report("  over import tensorflow", f"{times['one row'] / times['tensorflow']:.3f}", "under 0.1")


def grain_passes(sources: dict[str, object], batch_size: int) -> dict[str, Callable[[], object]]:
    """Returns one shuffled pass of Grain over each source, with no threads, as it is fastest on a warm cache."""

    def one_pass(source: object) -> None:
        batches = grain.MapDataset.source(source).shuffle(0).batch(batch_size)
        consume(batches.to_iter_dataset(grain.ReadOptions(0, 0)))

    return {f"Grain, {name}": functools.partial(one_pass, source) for name, source in sources.items()}


def consume(batches: Iterable[object]) -> None:
    collections.deque(batches, maxlen=0)


def report_against_grain(what: str, times: dict[str, float], target: str) -> None:
    fastest = min(seconds for name, seconds in times.items() if name.startswith("Grain"))
    report(what, f"{fastest / times['this package']:.1f} times faster than Grain", target)
    for name, seconds in times.items():
        report(f"  {name}", f"{seconds:.3f} s")


def small_batches(folder: pathlib.Path) -> None:
    """Times `Rows.batches` on rows of 16 float32 and a label. Grain is given the same arrays, in memory."""
    draw = np.random.default_rng(0)
    x, y = draw.random((SMALL_COUNT, 16), np.float32), draw.integers(0, 10, SMALL_COUNT)
    ds.save_dataset(tf.data.Dataset.from_tensor_slices((x, y)), folder / "small")
    rows = ds.arrays.load_arrays(folder / "small")

    class InMemory:
        def __len__(self) -> int:
            return SMALL_COUNT

        def __getitem__(self, index: int) -> object:
            return x[index], y[index]

    def with_numpy() -> None:
        order = np.random.default_rng(0).permutation(SMALL_COUNT)
        parts = (order[start : start + SMALL_BATCH] for start in range(0, SMALL_COUNT, SMALL_BATCH))
        consume((x[part], y[part]) for part in parts)

    works = {"this package": lambda: consume(rows.batches(SMALL_BATCH, seed=0)), "NumPy": with_numpy}
    times = medians(works, 9) | medians(grain_passes({"from memory": InMemory()}, SMALL_BATCH), 1)
    report_against_grain("batches of small rows", times, "at least 20")
    report("  over NumPy indexing in memory", f"{times['this package'] / times['NumPy']:.2f}", "at most 2")
    tracemalloc.start()
    consume(rows.batches(SMALL_BATCH, seed=0, epochs=2))
    report("  memory for each row", f"{tracemalloc.get_traced_memory()[1] / SMALL_COUNT:.1f} bytes", "at most 16")
    tracemalloc.stop()


def large_batches(folder: pathlib.Path) -> None:
    """Times `Rows.batches` on rows of 12 KiB, beside Grain on its own files."""
    writing = writers("rows", folder)
    writing["this package"]()
    writing["Grain"]()
    rows = ds.arrays.load_arrays(folder / "this package")
    records = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(str(folder / "Grain")))
    works = grain_passes({"from ArrayRecord": records.map(lambda row: np.frombuffer(row, np.uint8))}, BATCH)
    times = medians({"this package": lambda: consume(rows.batches(BATCH, seed=0)), **works}, ROUNDS)
    report_against_grain("batches of 12 KiB rows", times, "at least 5")


KINDS = {
    "rows": [functools.partial(measure, "rows")],
    "strings": [functools.partial(measure, "strings")],
    "opening": [opening],
    "batches": [small_batches, large_batches],
}

if __name__ == "__main__":
    for kind in sys.argv[1:] or KINDS:
        for benchmark in KINDS[kind]:
            with tempfile.TemporaryDirectory() as name:
                benchmark(pathlib.Path(name))
