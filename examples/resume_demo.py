"""A job trains on two workers and is killed in mid-epoch. It goes on with three, and sees every batch exactly once."""

import quiet  # noqa: F401

# isort: split

import contextlib
import hashlib
import multiprocessing
import pathlib
import pickle
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

from dataset_serialization import load_dataset, save_dataset

SEED, EPOCHS, BATCH = 0, 4, 32
SAVED_EVERY, KILLED_AT = 15, 52  # In steps. Each step takes one batch from every worker.


def pipeline() -> tf.data.Dataset:
    """Returns one epoch. It has no seed, and knows nothing of workers."""
    pixels, digits = load_digits(return_X_y=True)
    examples = tf.data.Dataset.from_tensor_slices(((pixels / 16).astype(np.float32), digits))
    return examples.map(lambda x, y: (x + tf.random.normal([64], stddev=0.1), y)).shuffle(len(examples)).batch(BATCH)


def digest(pixels: tf.Tensor) -> str:
    return hashlib.sha256(pixels.numpy()).hexdigest()


def work(blob: pathlib.Path, done: int, shard: tuple[int, int], driver: Connection) -> None:
    """Answers each set of weights with the loss and the gradient of this worker's next batch."""
    for pixels, digits in load_dataset(blob, seed=SEED, epochs=EPOCHS, start=done, shard=shard, even_shards=True):
        weights = tf.Variable(driver.recv())
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(digits, pixels @ weights))
        driver.send((digest(pixels), float(loss), tape.gradient(loss, weights).numpy()))
    driver.recv()
    driver.send(None)


@contextlib.contextmanager
def workers(blob: pathlib.Path, done: int, count: int) -> Iterator[list[Connection]]:
    """Starts the workers, and kills them at the end, wherever they are."""
    spawn = multiprocessing.get_context("spawn")
    pipes = [spawn.Pipe() for _ in range(count)]
    processes = [spawn.Process(target=work, args=(blob, done, (n, count), pipes[n][1])) for n in range(count)]
    try:
        for process, (_, its_end) in zip(processes, pipes, strict=True):
            process.start()
            its_end.close()
        yield [own_end for own_end, _ in pipes]
    finally:
        for process in filter(lambda process: process.pid, processes):
            process.kill()
            process.join()


def train(blob: pathlib.Path, checkpoint: pathlib.Path, count: int, killed_at: int | None = None) -> list[str]:
    """Goes on from the checkpoint, and returns the digests of all the batches that the weights have learnt from."""
    weights, seen = pickle.loads(checkpoint.read_bytes())
    print(f"{count} workers start with start={len(seen)}.", flush=True)
    with workers(blob, len(seen), count) as pipes:
        step = 0
        while step != killed_at:
            for pipe in pipes:
                pipe.send(weights)
            answers = [pipe.recv() for pipe in pipes]
            if not any(answers):
                break
            digests, losses, gradients = zip(*answers, strict=True)
            weights, seen, step = weights - np.mean(gradients, axis=0), [*seen, *digests], step + 1
            if step % SAVED_EVERY == 0:
                checkpoint.write_bytes(pickle.dumps((weights, seen)))
                print(f"  A checkpoint after {len(seen)} batches, at a loss of {np.mean(losses):.2f}.", flush=True)
    return seen


def main(folder: pathlib.Path) -> None:
    save_dataset(pipeline(), blob := folder / "digits.zip")
    (checkpoint := folder / "checkpoint").write_bytes(pickle.dumps((np.zeros((64, 10), np.float32), [])))
    lost = train(blob, checkpoint, count=2, killed_at=KILLED_AT)
    print(f"The job was killed after {len(lost)} batches, in its second epoch.")
    seen = train(blob, checkpoint, count=3)
    if seen != [digest(pixels) for pixels, _ in load_dataset(blob, seed=SEED, epochs=EPOCHS)]:
        raise SystemExit("The job did not see the batches of an undisturbed run.")
    print(f"The weights learnt from all {len(seen)} batches of {EPOCHS} epochs, each once and in order.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(pathlib.Path(temporary))
