"""Compares the partitioners' statistics, and the speed of reading a client, with flwr-datasets'."""

import os

os.environ.update(FLWR_TELEMETRY_ENABLED="0", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_OFFLINE="1")

import pathlib
import tempfile
import warnings

import datasets
import numpy as np
from flwr_datasets import partitioner as flower

from benchmarks.measuring import medians, report, seconds
from dataset_serialization import ClientStore, arrays, partitioners

CLIENTS, CLASSES, SEEDS = 50, 10, 20
LABELS = np.arange(20_000) % CLASSES


def statistics(clients: list[np.ndarray]) -> list[float]:
    counts = np.array([np.bincount(labels, minlength=CLASSES) for labels in clients])
    sizes = counts.sum(axis=1)
    return [sizes.std() / sizes.mean(), (counts > 0).sum(axis=1).mean(), (counts.max(axis=1) / sizes).mean()]


def our_clients(path: pathlib.Path, partitioner: object) -> list[np.ndarray]:
    with ClientStore(path, "w") as store:
        store.add_partitioned({"y": LABELS}, partitioner)
    with arrays.open_store(path) as clients:
        return [rows[:]["y"] for rows in clients.values()]


def their_clients(partitioner: flower.Partitioner, seed: int) -> list[np.ndarray]:
    partitioner.dataset = datasets.Dataset.from_dict({"y": LABELS}).shuffle(seed).with_format("numpy")
    return [partitioner.load_partition(number)[:]["y"] for number in range(CLIENTS)]


def pairs(seed: int) -> dict[str, tuple[object, flower.Partitioner]]:
    found = {"iid": (partitioners.iid(CLIENTS, seed=seed), flower.IidPartitioner(CLIENTS))}
    for alpha in (0.1, 0.5, 10.0):
        found[f"dirichlet, alpha {alpha}"] = (
            partitioners.dirichlet(CLIENTS, "y", alpha, seed=seed),
            flower.DirichletPartitioner(CLIENTS, "y", alpha, min_partition_size=1, seed=seed),
        )
    found["2 classes each"] = (
        partitioners.classes_per_client(CLIENTS, "y", 2, seed=seed),
        flower.PathologicalPartitioner(CLIENTS, "y", 2, class_assignment_mode="deterministic", seed=seed),
    )
    for each in (2, 5):
        found[f"{each} shards each"] = (
            partitioners.shards(CLIENTS, "y", each, seed=seed),
            flower.ShardPartitioner(CLIENTS, "y", num_shards_per_partition=each, seed=seed),
        )
    return found


def compare_statistics(path: pathlib.Path) -> None:
    print(f"Means over {SEEDS} seeds: the sizes' deviation / mean, classes a client, share of its largest class")
    for name in pairs(0):
        ours = np.mean([statistics(our_clients(path, pairs(seed)[name][0])) for seed in range(SEEDS)], axis=0)
        theirs = np.mean([statistics(their_clients(pairs(seed)[name][1], seed)) for seed in range(SEEDS)], axis=0)
        report(name, "{:.2f}  {:.2f}  {:.2f}".format(*ours), "flwr-datasets {:.2f}  {:.2f}  {:.2f}".format(*theirs))
        np.testing.assert_allclose(ours, theirs, rtol=0.1, atol=0.02)


def compare_speed(path: pathlib.Path) -> None:
    count = 100 * CLIENTS
    examples = {"x": np.random.default_rng(0).random((count, 784), np.float32), "y": LABELS[:count]}
    theirs = flower.DirichletPartitioner(CLIENTS, "y", 0.5, min_partition_size=1)
    theirs.dataset = datasets.Dataset.from_dict(examples).with_format("numpy")
    with ClientStore(path, "w") as store:
        write = seconds(lambda: store.add_partitioned(examples, partitioners.dirichlet(CLIENTS, "y", 0.5)))
    their_write = seconds(lambda: theirs.load_partition(0))
    report(
        f"partition {count:,} x 784", f"{write * 1e3:.0f} ms, to a file", f"flwr-datasets {their_write * 1e3:.0f} ms"
    )
    with arrays.open_store(path) as clients:
        works = {
            "ours": lambda: [rows[:] for rows in clients.values()],
            "theirs": lambda: [theirs.load_partition(number)[:] for number in range(CLIENTS)],
        }
        ours_ms, theirs_ms = (taken / CLIENTS * 1e3 for taken in medians(works, rounds=5).values())
    report("a client as NumPy arrays", f"{ours_ms:.2f} ms", f"flwr-datasets {theirs_ms:.2f} ms")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The specified min_partition_size")  # It says so each time it draws again.
    with tempfile.TemporaryDirectory() as folder:
        compare_statistics(pathlib.Path(folder, "store"))
        compare_speed(pathlib.Path(folder, "store"))
