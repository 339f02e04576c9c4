"""A seed gives the values that release 2 gave, and that release's pickles open. `testdata/make_seeds.py` wrote them."""

import contextlib
import functools
import json
import pickle
import tarfile
from unittest import mock

from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import _pickled_datasets
from testdata.make_seeds import FOLDER, contents, two_passes
from tests import support

# Each test checks one part of a file, so that several processes can share them.
PARTS = [*(("", slice(part, None, 8)) for part in range(8)), ("-drawing-once", slice(None))]


def part_of(name, part):
    records = list(map(json.loads, (FOLDER / f"{name}.jsonl").read_text().splitlines()))
    return list(enumerate(records))[part]


@functools.cache
def blobs(name):
    with tarfile.open(FOLDER / f"{name}.tar.xz") as archive:
        return [archive.extractfile(member).read() for member in archive]


class FrozenSeedsTest(support.TestCase):
    def unpacked(self, name):
        folder = self.folder()
        with tarfile.open(FOLDER / f"{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        return folder

    @parameterized.parameters(*PARTS)
    def test_blobs(self, suffix, part):
        for number, expected in part_of(f"blobs{suffix}", part):
            dataset = ds.deserialize_dataset(
                blobs(f"blobs{suffix}")[number], read_from="/dev/null", **expected["options"]
            )
            self.assertEqual(two_passes(dataset), expected["passes"], f"blob {number}: {expected['pipeline']}")

    @parameterized.parameters(*PARTS)
    def test_pinned_rounds(self, suffix, part):
        with ds.ClientStore(self.unpacked(f"rounds{suffix}") / "rounds.store", read_from="/dev/null") as store:
            for number, expected in part_of(f"rounds{suffix}", part):
                passes = {client_id: two_passes(client) for client_id, client in store.round(number).items()}
                self.assertEqual(passes, expected["passes"], f"round {number}: {expected['pipeline']}")

    def test_pickles(self):
        folder = self.unpacked("pickles")
        with contextlib.chdir(folder), mock.patch.object(_pickled_datasets, "_senders_options", None):
            for name, expected in json.loads((FOLDER / "pickles.json").read_text()).items():
                thing = pickle.loads((folder / "pickles" / name).read_bytes())
                with thing if hasattr(thing, "close") else contextlib.nullcontext():
                    self.assertEqual(contents(thing), expected, name)


if __name__ == "__main__":
    absltest.main()
