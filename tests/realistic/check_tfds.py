"""Takes the reader of TensorFlow Datasets through every way, on a dataset that is generated here.

That library looks for its own bucket, so this runs in a network namespace with only loopback.
"""

from examples import loopback_only

if __name__ == "__main__":
    loopback_only.enter()

import pathlib

import numpy as np
import tensorflow_datasets as tfds
from absl.testing import absltest

from tests.realistic import checks, pipelines

tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Or it would retry for a minute.


class Pets(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    pkg_dir_path = pathlib.Path(__file__).parent

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(None, None, 3)),
            "label": tfds.features.ClassLabel(names=["cat", "dog"]),
            "caption": tfds.features.Text(),
            "box": tfds.features.Tensor(shape=[4], dtype=np.int32),
        }
        return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for n in range(24):
            image = np.random.default_rng(n).integers(0, 256, (10 + n % 3, 12, 3), np.uint8)
            yield n, {"image": image, "label": n % 2, "caption": pipelines.sentence(n), "box": [0, 0, n, n]}


def pets(folder):
    builder = Pets(data_dir=folder)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3))
    examples = builder.as_dataset("train[:75%]", shuffle_files=True, read_config=tfds.ReadConfig(shuffle_seed=1))
    return examples.shuffle(8).map(lambda e: {**e, "image": pipelines.crop_and_flip(e["image"])}).batch(3)


class TfdsTest(checks.WaysTest):
    def test_every_way(self):
        self.check_every_way(pets)


if __name__ == "__main__":
    absltest.main()
