"""Times `save_json` and `load_json` on a 16 MB tensor, beside turbo-broccoli.

Needs turbo-broccoli==4.12.2, setuptools<81, networkx, joblib and safetensors==0.7.0.
"""

import pathlib
import statistics
import tempfile
import time

import numpy as np
import tensorflow as tf
import turbo_broccoli

from dataset_serialization import tensor_json

ROUNDS = 21
REPLACING = "save again"  # Only ours waits for the disk, so that a power cut cannot cost the old document.
LIBRARIES = (tensor_json, turbo_broccoli)


def time_once(library, tensor):
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "tensor.json")
        start = time.perf_counter()
        library.save_json(tensor, path)
        saved = time.perf_counter()
        restored = library.load_json(path)
        loaded = time.perf_counter()
        library.save_json(tensor, path)
        replaced = time.perf_counter()
    np.testing.assert_array_equal(restored, tensor)
    return {"save_json": saved - start, "load_json": loaded - saved, REPLACING: replaced - loaded}


def main():
    tensor = tf.random.stateless_normal([2000, 2000], seed=[0, 0])
    # The two take turns, so that a busy moment slows both. The first round warms up.
    rounds = [[time_once(library, tensor) for library in LIBRARIES] for _ in range(ROUNDS + 1)][1:]
    print(f"A float32 tensor of 16 MB, medians of {ROUNDS} rounds")
    print(f"{'':10} {'ours':>10} {'turbo-broccoli':>15} {'ratio':>6}  target")
    ratios = {}
    for call in ("save_json", "load_json", REPLACING):
        ours, theirs = (statistics.median(times[call] for times in column) for column in zip(*rounds, strict=True))
        ratios[call], target = ours / theirs, "" if call == REPLACING else "at most 1"
        print(f"{call:10} {ours * 1e3:7.1f} ms {theirs * 1e3:12.1f} ms {ratios[call]:6.2f}  {target}")


if __name__ == "__main__":
    main()
