"""A seed gives the values that release 2 gave, and that release's pickles open. `testdata/make_seeds.py` wrote them."""

import contextlib
import functools
import json
import pickle
import tarfile
from unittest import mock

from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import _pickling
from testdata.make_seeds import FOLDER, contents, two_passes
from tests import support

PARTS = 8  # Each test checks one part, so that several processes can share them.


def part_of(name, part):
    records = list(map(json.loads, (FOLDER / f"{name}.jsonl").read_text().splitlines()))
    return list(enumerate(records))[part::PARTS]


@functools.cache
def blobs():
    with tarfile.open(FOLDER / "blobs.tar.xz") as archive:
        return [archive.extractfile(member).read() for member in archive]


class FrozenSeedsTest(support.TestCase):
    def unpacked(self, name):
        folder = self.folder()
        with tarfile.open(FOLDER / f"{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        return folder

    @parameterized.parameters(*range(PARTS))
    def test_blobs(self, part):
        for number, expected in part_of("blobs", part):
            dataset = ds.deserialize_dataset(blobs()[number], **expected["options"])
            self.assertEqual(two_passes(dataset), expected["passes"], f"blob {number}: {expected['pipeline']}")

    @parameterized.parameters(*range(PARTS))
    def test_pinned_rounds(self, part):
        with ds.ClientStore(self.unpacked("rounds") / "rounds.store") as store:
            for number, expected in part_of("rounds", part):
                passes = {client_id: two_passes(client) for client_id, client in store.round(number).items()}
                self.assertEqual(passes, expected["passes"], f"round {number}: {expected['pipeline']}")

    def test_pickles(self):
        folder = self.unpacked("pickles")
        with contextlib.chdir(folder), mock.patch.object(_pickling, "_senders_options", None):
            for name, expected in json.loads((FOLDER / "pickles.json").read_text()).items():
                thing = pickle.loads((folder / "pickles" / name).read_bytes())
                with thing if hasattr(thing, "close") else contextlib.nullcontext():
                    self.assertEqual(contents(thing), expected, name)


if __name__ == "__main__":
    absltest.main()
