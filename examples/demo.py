"""Ships Keras's pipeline over a folder of handwritten digits to a second process, which trains on one shard of it."""

import quiet  # noqa: F401

# isort: split

import concurrent.futures
import multiprocessing
import os
import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

from dataset_serialization import deserialize_dataset, serialize_dataset

TEST_EXAMPLES = 300
EPOCHS = 15
SHARD = 0, 2  # The first of two workers.


def write_images(folder: pathlib.Path) -> None:
    """Writes scikit-learn's digits as PNG files, in one folder for each class."""
    digits = load_digits()
    for position, number in enumerate(np.random.default_rng(0).permutation(len(digits.target))):
        path = folder / ("test" if position < TEST_EXAMPLES else "train") / str(digits.target[number]) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(tf.io.encode_png((digits.images[number, :, :, None] * 15).astype(np.uint8)).numpy())


def read_images(folder: pathlib.Path) -> tf.data.Dataset:
    batches = tf.keras.utils.image_dataset_from_directory(folder, color_mode="grayscale", image_size=(8, 8))
    return batches.map(lambda images, labels: (images / 240, labels))


def add_noise(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return images + tf.random.normal(tf.shape(images), stddev=0.05), labels


def timed(work: Callable[[], Any]) -> tuple[Any, str]:
    """A process's first call also imports and warms up, so there are two."""
    milliseconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = work()
        milliseconds.append((time.perf_counter() - start) * 1e3)
    return result, f"{milliseconds[1]:.1f} ms (the first time, {milliseconds[0]:.0f} ms)"


def train(training_blob: bytes, test_blob: bytes, folder: str) -> None:
    # A blob holds the names of the files, and opens only those that the receiver grants.
    training, taken = timed(lambda: deserialize_dataset(training_blob, read_from=folder, seed=7, shard=SHARD))
    print(f"Process {os.getpid()} read its shard of {len(training)} batches in {taken}. Training ...", flush=True)
    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Flatten(), layers.Dense(128, activation="relu"), layers.Dense(10)])
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.Adam(0.005), loss, metrics=["accuracy"])
    model.fit(training, epochs=EPOCHS, shuffle=False, verbose=0)
    _, accuracy = model.evaluate(deserialize_dataset(test_blob, read_from=folder), verbose=0)
    print(f"Accuracy on {TEST_EXAMPLES} other digits: {accuracy:.1%}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_images(pathlib.Path(folder))
        training, test = read_images(pathlib.Path(folder, "train")), read_images(pathlib.Path(folder, "test"))
        training = training.map(add_noise)
        blob, taken = timed(lambda: serialize_dataset(training))
        print(f"Process {os.getpid()} wrote {len(training)} batches as {len(blob):,} bytes in {taken}.", flush=True)
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as receiver:
            receiver.submit(train, blob, serialize_dataset(test), folder).result()


if __name__ == "__main__":
    main()
