"""The reader's options for training: `python -m benchmarks.replay_speed [PART ...]`.

Most parts read images that are shuffled, repeated, decoded, augmented and batched.
"""

import collections
import functools
import pathlib
import sys
import tempfile
import time

import numpy as np
import tensorflow as tf

import dataset_serialization as ds
from benchmarks.measuring import medians, report
from tests.realistic import pipelines as corpus

IMAGES, SIDE, CROP, BATCH = 4096, 96, 80, 32
EPOCHS, SKIPPED, SHARDS = 4, 2000, 8
ROWS, SMALL_ROWS = 100_000, 10**6
# The corpus's pipelines that spend their time on files. For an endless one, the batches of one epoch.
READING = {
    "keras_image_folder": None,
    "keras_text_folder": None,
    "keras_audio_folder": None,
    "csv_table": 5280,
    "classification_with_mixup": 1440,
    "decoded_before_the_shuffle": None,
    "image_and_mask": 1280,
    "weighted_mixture": 11520,
    "packed_tokens": None,
    "bucketed_tokens": None,
}


def augmented(jpeg: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    image = tf.image.random_crop(tf.io.decode_jpeg(jpeg, 3), [CROP, CROP, 3])
    return tf.image.random_brightness(tf.image.random_flip_left_right(tf.cast(image, tf.float32) / 255), 0.1), label


@functools.cache
def images() -> tf.data.Dataset:
    coarse = np.random.default_rng(0).integers(256, size=(IMAGES, 12, 12, 3))
    jpegs = [tf.io.encode_jpeg(image) for image in tf.cast(tf.image.resize(coarse, [SIDE, SIDE]), tf.uint8)]
    return tf.data.Dataset.from_tensor_slices((tf.stack(jpegs), np.arange(IMAGES) % 10))


def shuffled_first(epochs: int | None) -> bytes:
    return ds.serialize_dataset(images().shuffle(IMAGES).repeat(epochs).map(augmented, tf.data.AUTOTUNE).batch(BATCH))


def drain(dataset: tf.data.Dataset) -> None:
    collections.deque(dataset, maxlen=0)


def skipping() -> None:
    blob = shuffled_first(None)
    works = {
        "plain": lambda: next(iter(ds.deserialize_dataset(blob, seed=0).skip(SKIPPED))),
        "option": lambda: next(iter(ds.deserialize_dataset(blob, seed=0, skip=SKIPPED))),
        "first": lambda: next(iter(ds.deserialize_dataset(blob, seed=0))),
    }
    plain, option, first = medians(works, rounds=2).values()
    report(f"the first batch after .skip({SKIPPED})", f"{plain:.1f} s")
    report(f"  after skip={SKIPPED}", f"{option * 1e3:.0f} ms, {plain / option:.0f} times sooner", "at least 20")
    report("  the first batch of all", f"{first * 1e3:.0f} ms")


def passes() -> None:
    blob = shuffled_first(EPOCHS)

    def one_pass(**options: object) -> object:
        return lambda: drain(ds.deserialize_dataset(blob, **options))

    works = {"unseeded": one_pass(), "seeded": one_pass(seed=0), "shard": one_pass(seed=0, shard=(1, SHARDS))}
    unseeded, seeded, shard = medians(works, rounds=5).values()
    report("an unseeded pass", f"{unseeded:.2f} s")
    report("  seeded", f"{seeded:.2f} s, {seeded / unseeded:.2f} times", "at most 1.15")
    report(f"  one of {SHARDS} shards", f"{shard:.2f} s, {shard / seeded:.2f} of a seeded pass", "at most 0.25")


def costs() -> None:
    """Compares each option with its plain call, where there is little or no work to save."""
    rows = tf.data.Dataset.from_tensor_slices((np.zeros((ROWS, 8), np.float32), np.arange(ROWS, dtype=np.int32)))
    light = rows.take(ROWS // 5).map(lambda x, y: (x + 1, y))
    pipelines = {
        "rows one by one": rows.take(ROWS // 10),
        "batches of 4 rows": rows.take(ROWS // 3).batch(4),
        "batches of 128 rows": rows.batch(128).repeat(4),
        "a light map and batches": light.batch(128),
        "the same, repeated": light.batch(128).repeat(2),
    }
    for name, pipeline in pipelines.items():
        load = functools.partial(ds.deserialize_dataset, ds.serialize_dataset(pipeline))
        datasets = {
            ".shard": load().shard(2, 0),
            "shard": load(shard=(0, 2)),
            ".skip": load().skip(3),
            "skip": load(skip=3),
        }
        times = medians({key: functools.partial(drain, each) for key, each in datasets.items()}, rounds=5)
        ratios = ", ".join(f"{times[option] / times['.' + option]:.2f}" for option in ("shard", "skip"))
        report(f"shard=, skip= / plain: {name}", ratios, "at most 1.2")


def loads() -> None:
    blob = shuffled_first(EPOCHS)
    works = {"plain": lambda: ds.deserialize_dataset(blob), "seeded": lambda: ds.deserialize_dataset(blob, seed=0)}
    plain, seeded = medians(works, rounds=20).values()
    report("a load, with no option and with a seed", f"{plain * 1e3:.0f} ms, {seeded * 1e3:.0f} ms")


def decoded_first() -> None:
    """The decode stands before the shuffle, as many pipelines are written."""
    blob = ds.serialize_dataset(images().map(augmented, tf.data.AUTOTUNE).shuffle(1024).batch(BATCH))
    load = functools.partial(ds.deserialize_dataset, blob, seed=0)
    works = {
        "plain": lambda: drain(load(epochs=EPOCHS).shard(SHARDS, 1)),
        "option": lambda: drain(load(epochs=EPOCHS, shard=(1, SHARDS))),
    }
    plain, option = medians(works, rounds=2).values()
    report(f"decoded first: one of {SHARDS} shards", f"{plain / option:.1f} times faster than .shard", "at least 3")
    works = {
        "plain": lambda: next(iter(load(epochs=20).skip(SKIPPED))),
        "option": lambda: next(iter(load(epochs=20, start=SKIPPED))),
    }
    plain, option = medians(works, rounds=1).values()
    report(f"  the first batch after start={SKIPPED}", f"{plain / option:.0f} times sooner than .skip", "at least 10")
    works = {str(k): lambda k=k: next(iter(load(epochs=range(k, k + 1)))) for k in (0, 1000)}
    first, far = medians(works, rounds=5).values()
    report("  the first batch of epoch 1000", f"{far / first:.2f} times that of epoch 0", "at most 1.5")


def source_shards() -> None:
    """Compares the CPU time of a pass, from `iter()` on, over the tests' realistic pipelines with more data."""

    def cpu_seconds(dataset: tf.data.Dataset) -> float:
        next(iter(dataset))  # tf.data optimizes a dataset for its first iterator.
        start = time.process_time()
        drain(dataset)
        return time.process_time() - start

    corpus.FILES, corpus.RECORDS, corpus.PIXELS = 24, 40, 16
    for name, batches in READING.items():
        with tempfile.TemporaryDirectory() as folder:
            blob = ds.serialize_dataset(corpus.PIPELINES[name](pathlib.Path(folder)))
            load = functools.partial(ds.deserialize_dataset, blob, read_from=folder, seed=0)
            whole, share = load(), load(shard=(1, SHARDS), shard_by="source")
            if batches:
                whole, share = whole.take(batches), share.take(batches // SHARDS)
            ratio = cpu_seconds(whole) / cpu_seconds(share)
        report(f'shard_by="source": {name}', f"{ratio:.1f} times less CPU", "at least 5")


def mapped_rows() -> None:
    """Compares mapped rows of 16 floats and a label with the same in memory."""
    features = np.random.default_rng(0).random((SMALL_ROWS, 16), np.float32)
    rows = tf.data.Dataset.from_tensor_slices((features, np.arange(SMALL_ROWS) % 10))
    ways = {
        "shuffled with no seed": (lambda dataset: dataset.shuffle(SMALL_ROWS).batch(256), "at least 3"),
        "in order": (lambda dataset: dataset.batch(256), "at least 1.5"),
        "shuffled under a seed": (lambda dataset: dataset.shuffle(SMALL_ROWS, seed=1).batch(256), "at least 1.2"),
    }
    with tempfile.TemporaryDirectory() as folder:
        ds.save_dataset(rows, path := pathlib.Path(folder, "rows.zip"))
        for name, (stages, target) in ways.items():
            datasets = {"memory": stages(rows), "mapped": stages(ds.load_dataset(path, mmap=True))}
            memory, mapped = medians({key: functools.partial(drain, d) for key, d in datasets.items()}, 2).values()
            report(f"mapped small rows, {name}", f"{mapped:.2f} s, {memory / mapped:.1f} times faster", target)


PARTS = skipping, passes, loads, costs, decoded_first, source_shards, mapped_rows

if __name__ == "__main__":
    for part in PARTS:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
