"""Tables in and out, beside pyarrow: `python -m benchmarks.table_speed [MEBIBYTES [KIND ...]]`.

The size is that of the table in memory, 2048 by default. The kinds are `numbers`, `vectors` and `images`. Each
memory figure comes from a process of its own, as memory that an earlier job has freed would hide it.
"""

import collections
import contextlib
import io
import multiprocessing
import os
import pathlib
import sys
import tempfile
import threading
import time
from collections.abc import Callable

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import dataset_serialization as ds
from benchmarks.measuring import medians, report
from dataset_serialization._cli import main

ROW_GROUP_BYTES = 2**27  # As Spark writes them.
USERS = 1000
ROUNDS = 2


def numbers(draw: np.random.Generator, size: int) -> dict[str, pa.Array]:
    """Small rows: 14 columns of float32, and a short text."""
    count = size // 76
    words = pa.array([f"word {number}" for number in range(100)]).take(draw.integers(0, 100, count))
    return {"word": words, **{f"x{column}": pa.array(draw.random(count, np.float32)) for column in range(14)}}


def vectors(draw: np.random.Generator, size: int) -> dict[str, pa.Array]:
    """Rows of about 1 KiB: an embedding, and tokens of any length."""
    count = size // 1024
    offsets = np.append(0, draw.integers(0, 256, count).cumsum()).astype(np.int32)
    tokens = pa.ListArray.from_arrays(offsets, draw.integers(0, 50_000, offsets[-1], np.int32))
    return {"embedding": pa.FixedSizeListArray.from_arrays(draw.random(count * 128, np.float32), 128), "tokens": tokens}


def images(draw: np.random.Generator, size: int) -> dict[str, pa.Array]:
    """Rows of about 12 KiB of bytes that do not compress."""
    return {"image": pa.array([draw.bytes(length) for length in draw.integers(1, 24 * 2**10, size // (12 * 2**10))])}


KINDS = {"numbers": numbers, "vectors": vectors, "images": images}


def write_parquet(kind: str, size: int, path: pathlib.Path) -> None:
    draw, writer = np.random.default_rng(0), None
    for start in range(0, size, ROW_GROUP_BYTES):
        group = pa.table(KINDS[kind](draw, min(ROW_GROUP_BYTES, size - start)))
        group = group.append_column("user", [draw.integers(0, USERS, len(group))])
        writer = writer or pq.ParquetWriter(path, group.schema)
        writer.write_table(group, len(group))
    writer.close()


def read_and_write_with_pyarrow(folder: pathlib.Path) -> None:
    """Reads the file with pyarrow, and writes its buffers plainly. It syncs the file, as `save_table` does."""
    table = pq.read_table(folder / "in.parquet")
    with open(folder / "plain", "wb") as file:
        for column in table.columns:
            file.writelines(buffer for chunk in column.chunks for buffer in chunk.buffers() if buffer)
        file.flush()
        os.fsync(file.fileno())


def save_table(folder: pathlib.Path) -> None:
    ds.tables.save_table(folder / "in.parquet", folder / "rows.zip")


def to_arrow_of_rows(folder: pathlib.Path) -> None:
    collections.deque(ds.tables.to_arrow(ds.arrays.load_arrays(folder / "rows.zip")), maxlen=0)


def add_partitioned(folder: pathlib.Path) -> None:
    with ds.ClientStore(folder / "clients.store", "w") as store:
        store.add_partitioned(folder / "in.parquet", "user")


def convert(folder: pathlib.Path, source: str, target: str) -> None:
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        assert main.main(["convert", "--overwrite", str(folder / source), str(folder / target)]) == 0, errors.getvalue()


JOBS: dict[str, Callable[[pathlib.Path], None]] = {
    "save_table": save_table,
    "to_arrow of its rows": to_arrow_of_rows,
    "convert, blob to Parquet": lambda folder: convert(folder, "rows.zip", "out.parquet"),
    "add_partitioned": add_partitioned,
    "convert, store to Parquet": lambda folder: convert(folder, "clients.store", "out.parquet"),
}


def run_job(name: str, kind: str, folder: pathlib.Path) -> tuple[float, float]:
    """Returns a job's seconds, and the most resident megabytes that it adds. The pages of mapped files count."""
    with tempfile.TemporaryDirectory() as small:  # Imports all that the job needs.
        write_parquet(kind, 2**16, pathlib.Path(small, "in.parquet"))
        for job in JOBS.values():
            job(pathlib.Path(small))
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    JOBS[name](folder)
    done.set()
    return time.perf_counter() - start, (max(sizes) - sizes[0]) / 1e6


def measure(kind: str, size: int, folder: pathlib.Path) -> None:
    write_parquet(kind, size, folder / "in.parquet")
    times = medians(
        {"save_table": lambda: save_table(folder), "pyarrow": lambda: read_and_write_with_pyarrow(folder)}, ROUNDS
    )
    (folder / "plain").unlink()
    report(f"{kind}: save_table over pyarrow and a write", f"{times['save_table'] / times['pyarrow']:.2f}", "at most 3")
    report("  pyarrow's read and a plain write", f"{times['pyarrow']:.2f} s")
    for name in JOBS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, megabytes = pool.apply(run_job, (name, kind, folder))
        report(f"  {name}", f"{megabytes:.0f} MB more memory, {seconds:.2f} s", "under 300 MB")


if __name__ == "__main__":
    mebibytes = int(sys.argv[1]) if len(sys.argv) > 1 else 2048
    for kind in sys.argv[2:] or KINDS:
        with tempfile.TemporaryDirectory() as name:
            measure(kind, mebibytes * 2**20, pathlib.Path(name))
