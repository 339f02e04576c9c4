"""A quick, seeded run of the fuzzers."""

import random

from absl.testing import absltest, parameterized

import dataset_serialization as ds
from tests.fuzz import targets


class SeededTest(parameterized.TestCase):
    @parameterized.parameters(*targets.TARGETS)
    def test_parser_only_ever_refuses(self, name):
        target, draw = targets.TARGETS[name], random.Random(0)

        def change_bytes(data):
            place = draw.randrange(len(data))
            return data[:place] + draw.randbytes(1) + data[place + 1 :]

        for _ in range(300):
            data = target.mutate(draw.choice(target.seeds), draw, change_bytes)
            try:
                target.parse(data)
            except Exception as error:
                self.fail(f"{error!r} for {data!r}")

    def test_repair_gets_a_change_past_the_checksums(self):
        changed = ds.serialize_dataset(targets.support.D.range(3)).replace(b'"cardinality":3', b'"cardinality":4')
        self.assertRaises(ds.CorruptDataError, ds.inspect_dataset, changed)
        self.assertEqual(ds.inspect_dataset(targets.with_checksums_repaired(changed)).cardinality, 4)


if __name__ == "__main__":
    absltest.main()
