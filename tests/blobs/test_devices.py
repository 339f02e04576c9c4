"""A blob names no device, so it opens on a machine that lacks the sender's."""

import textwrap

from absl.testing import absltest

import dataset_serialization as ds
from tests import support

# Devices have to be set up before TensorFlow runs anything. The last one is a GPU where there is one.
SENDER = """
    import numpy as np, tensorflow as tf, dataset_serialization as ds
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    device = tf.config.list_logical_devices()[-1].name
    with tf.device(device):
        scale, rows = tf.Variable(2.0), tf.identity(np.arange(30_000, dtype="f").reshape(3, -1))

    def pinned(row):
        with tf.device(device):
            return tf.function(lambda: row[0] * scale)()

    dataset = tf.data.Dataset.from_tensor_slices(rows).map(pinned)
    ds.save_dataset(dataset, "pinned")
    ds.save_dataset(dataset.apply(tf.data.experimental.prefetch_to_device(device)), "prefetched")
    with tf.device(device):
        ds.save_dataset(ds.load_dataset("pinned"), "in scope")
"""


class DevicesTest(support.TestCase):
    def test_blob_names_no_device(self):
        folder = self.folder()
        result = support.python("-c", textwrap.dedent(SENDER), cwd=folder)
        self.assertEqual(result.returncode, 0, result.stderr)
        for name in ("pinned", "prefetched", "in scope"):
            self.assertNotRegex((folder / name).read_bytes(), rb"[CG]PU|/device:")
            self.assertEqual(support.values(ds.load_dataset(folder / name)), [0, 20_000, 40_000])


if __name__ == "__main__":
    absltest.main()
