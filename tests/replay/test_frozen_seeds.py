"""A seed gives the values that the releases gave, and their pickles open. Scripts in `testdata/` wrote them."""

import contextlib
import functools
import json
import pickle
import tarfile
from unittest import mock

from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import _pickled_datasets
from testdata.make_seeds import contents, two_passes
from tests import support
from tests.support import TESTDATA


def parts(kind):
    """Returns names of files, each with a slice of its records, so that several processes can share a long file."""
    whole = f"seeds-1/{kind}-drawing-once", f"seeds-2/{kind}"
    return [*((f"seeds-1/{kind}", slice(part, None, 8)) for part in range(8)), *((name, slice(None)) for name in whole)]


def part_of(name, part):
    records = list(map(json.loads, (TESTDATA / f"{name}.jsonl").read_text().splitlines()))
    return list(enumerate(records))[part]


@functools.cache
def blobs(name):
    with tarfile.open(TESTDATA / f"{name}.tar.xz") as archive:
        return [archive.extractfile(member).read() for member in archive]


class FrozenSeedsTest(support.TestCase):
    def unpacked(self, name):
        folder = self.folder()
        with tarfile.open(TESTDATA / f"{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        return folder

    @parameterized.parameters(*parts("blobs"))
    def test_blobs(self, name, part):
        self.assert_blobs_give_their_values(name, part)

    def test_options_for_workers(self):
        self.assert_blobs_give_their_values("seeds-2/blobs-for-workers", slice(None))

    def assert_blobs_give_their_values(self, name, part):
        for number, expected in part_of(name, part):
            dataset = ds.deserialize_dataset(blobs(name)[number], read_from="/dev/null", **expected["options"])
            self.assertEqual(two_passes(dataset), expected["passes"], f"blob {number}: {expected['pipeline']}")

    @parameterized.parameters(*parts("rounds"))
    def test_pinned_rounds(self, name, part):
        with ds.ClientStore(self.unpacked(name) / "rounds.store", read_from="/dev/null") as store:
            for number, expected in part_of(name, part):
                passes = {client_id: two_passes(client) for client_id, client in store.round(number).items()}
                self.assertEqual(passes, expected["passes"], f"round {number}: {expected['pipeline']}")

    @parameterized.parameters("seeds-1/pickles", "seeds-2/pickles")
    def test_pickles(self, archive):
        folder = self.unpacked(archive)
        with contextlib.chdir(folder), mock.patch.object(_pickled_datasets, "_senders_options", None):
            for name, expected in json.loads((TESTDATA / f"{archive}.json").read_text()).items():
                thing = pickle.loads((folder / "pickles" / name).read_bytes())
                with thing if hasattr(thing, "close") else contextlib.nullcontext():
                    self.assertEqual(contents(thing), expected, name)

    def test_pickled_partitioners_of_release_3(self):
        partitioners = pickle.loads((TESTDATA / "seeds-2/partitioners.pickle").read_bytes())
        expected = json.loads((TESTDATA / "seeds-2/partitioners.json").read_text())
        self.assertEqual({name: contents(each) for name, each in partitioners.items()}, expected)


if __name__ == "__main__":
    absltest.main()
