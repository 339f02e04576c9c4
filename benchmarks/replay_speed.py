"""The reader's `seed`, `shard` and `skip`, on images that are shuffled, repeated, decoded, augmented and batched."""

import collections
import functools

import numpy as np
import tensorflow as tf

import dataset_serialization as ds
from benchmarks.measuring import medians, report

IMAGES, SIDE, CROP, BATCH = 4096, 96, 80, 32
EPOCHS, SKIPPED, SHARDS = 4, 2000, 8
ROWS = 100_000


def augmented(jpeg: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    image = tf.image.random_crop(tf.io.decode_jpeg(jpeg, 3), [CROP, CROP, 3])
    return tf.image.random_brightness(tf.image.random_flip_left_right(tf.cast(image, tf.float32) / 255), 0.1), label


def blobs() -> tuple[bytes, bytes]:
    """Returns the pipeline with a few epochs, and the endless one."""
    coarse = np.random.default_rng(0).integers(256, size=(IMAGES, 12, 12, 3))
    jpegs = [tf.io.encode_jpeg(image) for image in tf.cast(tf.image.resize(coarse, [SIDE, SIDE]), tf.uint8)]
    shuffled = tf.data.Dataset.from_tensor_slices((tf.stack(jpegs), np.arange(IMAGES) % 10)).shuffle(IMAGES)
    pipelines = (shuffled.repeat(count).map(augmented, tf.data.AUTOTUNE).batch(BATCH) for count in (EPOCHS, None))
    return tuple(map(ds.serialize_dataset, pipelines))


def skipping(blob: bytes) -> None:
    works = {
        "plain": lambda: next(iter(ds.deserialize_dataset(blob, seed=0).skip(SKIPPED))),
        "option": lambda: next(iter(ds.deserialize_dataset(blob, seed=0, skip=SKIPPED))),
        "first": lambda: next(iter(ds.deserialize_dataset(blob, seed=0))),
    }
    plain, option, first = medians(works, rounds=2).values()
    report(f"the first batch after .skip({SKIPPED})", f"{plain:.1f} s")
    report(f"  after skip={SKIPPED}", f"{option * 1e3:.0f} ms, {plain / option:.0f} times sooner", "at least 20")
    report("  the first batch of all", f"{first * 1e3:.0f} ms")


def passes(blob: bytes) -> None:
    def one_pass(**options: object) -> object:
        return lambda: collections.deque(ds.deserialize_dataset(blob, **options), maxlen=0)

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
        times = medians(
            {key: functools.partial(collections.deque, each, 0) for key, each in datasets.items()}, rounds=5
        )
        ratios = ", ".join(f"{times[option] / times['.' + option]:.2f}" for option in ("shard", "skip"))
        report(f"shard=, skip= / plain: {name}", ratios, "at most 1.2")


def loads(blob: bytes) -> None:
    works = {"plain": lambda: ds.deserialize_dataset(blob), "seeded": lambda: ds.deserialize_dataset(blob, seed=0)}
    plain, seeded = medians(works, rounds=20).values()
    report("a load, with no option and with a seed", f"{plain * 1e3:.0f} ms, {seeded * 1e3:.0f} ms")


if __name__ == "__main__":
    finite, endless = blobs()
    skipping(endless)
    passes(finite)
    loads(finite)
    costs()
