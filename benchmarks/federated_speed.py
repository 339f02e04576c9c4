"""Measures views, `arrays.open_store` and `add_partitioned`."""

import argparse
import collections
import contextlib
import io
import os
import pathlib
import sqlite3
import subprocess
import sys
import tarfile
import tempfile

import numpy as np
import tensorflow as tf

from benchmarks.measuring import medians, report
from dataset_serialization import ClientStore, arrays, partitioners

EXAMPLES, FEATURES = 100, 784
COHORT, BATCH = 50, 20
RELEASE_1 = "9d9bf07"

# Runs under this checkout and under release 1, which takes only a dataset and a function.
_PARTITION = """
import sys, time, numpy as np, tensorflow as tf
from dataset_serialization import ClientStore
path, clients = sys.argv[1], int(sys.argv[2])
random = np.random.default_rng(0)
examples = {"x": random.random((10 * clients, 8), np.float32), "user": random.permutation(10 * clients) % clients}
pooled = tf.data.Dataset.from_tensor_slices(examples)
key_fn = {"field": lambda example: example["user"], "computed": lambda example: example["user"] + 1}[sys.argv[3]]
start = time.perf_counter()
with ClientStore(path, "w") as store:
    store.add_partitioned(pooled, key_fn)
print(time.perf_counter() - start)
"""


def drain(*datasets: tf.data.Dataset) -> None:
    for dataset in datasets:
        collections.deque(dataset, maxlen=0)


def batches(client: tf.data.Dataset) -> tf.data.Dataset:
    return client.shuffle(EXAMPLES).batch(BATCH).map(lambda batch: (batch["x"] * 2 - 1, batch["y"]))


def fill(path: pathlib.Path) -> None:
    count = COHORT * EXAMPLES
    pixels = np.random.default_rng(0).random((count, FEATURES), np.float32)
    with ClientStore(path, "w") as store:
        examples = {"x": pixels, "y": np.arange(count) % 10, "user": np.arange(count) // EXAMPLES}
        store.add_partitioned(examples, "user", drop_key=True)


def rounds(folder: pathlib.Path, options: argparse.Namespace) -> None:
    fill(folder / "rounds.store")
    with ClientStore(folder / "rounds.store") as store:
        view, ids = store.preprocess(batches), list(store)
        works = {
            "plain": lambda: drain(*(batches(store[client_id]) for client_id in ids)),
            "cohort": lambda: drain(*view.cohort(1, ids).values()),
            "stream": lambda: drain(view.stream(1, ids)),
        }
        times = {name: taken / COHORT for name, taken in medians(works, rounds=5).items()}
    report("a client, plain", f"{times['plain'] * 1e3:.1f} ms")
    for name, target in ("cohort", "at least 1.5, goal 3"), ("stream", "at least 4, goal 7"):
        report(f"  through {name}", f"{times[name] * 1e3:.1f} ms, {times['plain'] / times[name]:.1f} x faster", target)


def rows(folder: pathlib.Path, options: argparse.Namespace) -> None:
    path = folder / "rows.store"
    fill(path)
    query = "SELECT data FROM clients JOIN chunks USING (content) WHERE id = ?"
    with arrays.open_store(path) as clients, contextlib.closing(sqlite3.connect(path)) as bare:
        ids = list(clients)

        def read_bare() -> None:
            for client_id in ids:
                bare.execute(query, [client_id.encode()]).fetchall()

        def read_arrays() -> None:
            for client_id in ids:
                clients[client_id][:]

        times = medians({"bare": read_bare, "arrays": read_arrays}, rounds=50)
    bare_us, arrays_us = (taken / COHORT * 1e6 for taken in times.values())
    figure = f"{arrays_us:.0f} us, {arrays_us / bare_us:.2f} x bare SQLite"
    report("a client through arrays.open_store", figure, "at most 3, goal 1.5")


def pooled(folder: pathlib.Path, options: argparse.Namespace) -> None:
    """The last two sizes pass the 128 MiB that a view keeps in memory, so each pass reads them from the file."""
    for clients, features in (1000, 16), (300, FEATURES), (6000, 64), (500, FEATURES):
        count = clients * EXAMPLES
        examples = {"x": np.random.default_rng(0).random((count, features), np.float32), "y": np.arange(count) % 10}
        with ClientStore(folder / "pooled.store", "w") as store:
            store.add_partitioned(examples, partitioners.iid(clients))
            baseline, again, first = _pooled_passes(store, tf.data.Dataset.from_tensor_slices(examples))
        figure = f"{again / baseline:.1f} x in memory, {first / baseline:.1f} x at first"
        report(f"pooled, {clients:,} clients of {EXAMPLES} x {features}", figure, "at most 2")


def _pooled_passes(store: ClientStore, in_memory: tf.data.Dataset) -> list[float]:
    """Returns the seconds of a pass in batches of 256: in memory, of a view that was pooled before, of a new one."""
    works = {
        "memory": lambda: drain(in_memory.batch(256)),
        "again": lambda: drain(store.pooled().batch(256)),
        "first": lambda: drain(store.subset(store).pooled().batch(256)),
    }
    return list(medians(works, rounds=3).values())


def partition(folder: pathlib.Path, options: argparse.Namespace) -> None:
    """It needs the repository's history, to measure release 1 itself."""

    def run(checkout: pathlib.Path, key: str) -> float:
        command = [sys.executable, "-c", _PARTITION, path, str(options.clients), key]
        environment = {**os.environ, "PYTHONPATH": str(checkout)}
        return float(subprocess.check_output(command, cwd=checkout, env=environment))

    path, root = folder / "small.store", pathlib.Path(__file__).parents[1]
    new = {"a field": run(root, "field"), "a computed key": run(root, "computed")}
    extra = os.path.getsize(path) / options.clients - 10 * (8 * 4 + 8)
    path.unlink()
    archive = subprocess.check_output(["git", "archive", RELEASE_1, "dataset_serialization"], cwd=root)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "release", filter="data")
    old = run(folder / "release", "field")
    report(f"partition {options.clients:,} clients of 10 x 8, release 1", f"{old:.1f} s")
    for name, taken in new.items():
        report(f"  by {name}", f"{taken:.2f} s, {old / taken:.0f} x faster", "at least 10, goal 50")
    report("  the file beyond the data, for each client", f"{extra:.0f} bytes", "at most 250, goal 100")


def main() -> None:
    parts = {"rounds": rounds, "rows": rows, "pooled": pooled, "partition": partition}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts), nargs="+", default=list(parts))
    parser.add_argument("--clients", type=int, default=100_000)
    options = parser.parse_args()
    print(f"TensorFlow {tf.__version__}, SQLite {sqlite3.sqlite_version}, {os.cpu_count()} cores")
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](pathlib.Path(folder), options)


if __name__ == "__main__":
    main()
