"""The real loaders of PyTorch and Grain read `Rows` in worker processes, with no TensorFlow in any of them."""

import multiprocessing
import pathlib
import sys
import tempfile

import numpy as np

from dataset_serialization import arrays

COUNT = 100


def write(path):
    import tensorflow as tf

    import dataset_serialization as ds

    numbers = tf.data.Dataset.range(COUNT)
    ds.save_dataset(numbers.map(lambda n: {"x": tf.fill([2, 3], n), "name": tf.as_string(n)}), path, record="all")


def without_tensorflow(element):
    assert "tensorflow" not in sys.modules
    return element


def collate(elements):
    import torch

    return without_tensorflow(torch.utils.data.default_collate(elements))


def check(name, batches):
    seen = []
    for batch in batches:
        numbers = [int(word) for word in batch["name"]]
        assert np.asarray(batch["x"]).tolist() == [[[number] * 3] * 2 for number in numbers]
        seen += numbers
    assert seen != sorted(seen) == list(range(COUNT))
    print(name, "reads the rows")


def with_pytorch(rows):
    import torch

    for start in ("fork", "spawn"):
        options = {"num_workers": 2, "multiprocessing_context": start, "collate_fn": collate}
        check(f"PyTorch, with {start},", torch.utils.data.DataLoader(rows, 8, shuffle=True, **options))


def with_grain(path):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    rows = arrays.load_arrays(path)
    batches = grain.MapDataset.source(rows).shuffle(0).map(without_tensorflow).batch(8).to_iter_dataset()
    check("Grain's MapDataset", batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=2)))

    def loader(source):
        sampler = grain.samplers.IndexSampler(COUNT, grain.sharding.NoSharding(), True, num_epochs=1, seed=0)
        steps = [grain.transforms.Batch(8)]
        return iter(grain.DataLoader(data_source=source, sampler=sampler, operations=steps, worker_count=2))

    first, second = loader(rows), loader(arrays.load_arrays(path))
    before = next(first)
    second.set_state(first.get_state())  # Grain checks that the two sources have one `repr`.
    check("Grain's DataLoader, resumed,", [before, *second])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rows_path = pathlib.Path(folder, "rows.zip")
        (writer := multiprocessing.get_context("spawn").Process(target=write, args=[rows_path])).start()
        writer.join()
        with_pytorch(arrays.load_arrays(rows_path))
        with_grain(rows_path)
        without_tensorflow(None)
