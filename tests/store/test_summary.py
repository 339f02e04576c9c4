"""What the command shows and checks of a store."""

import json

import rich.console
import tensorflow as tf
from absl.testing import absltest

from dataset_serialization import ClientStore, CorruptDataError, NotAllowedError, save_dataset
from dataset_serialization._cli import stores
from tests.store.support import StoreTestCase, flip_a_bit, noise, numbers, sql

D = tf.data.Dataset


def drawn(summary):
    console = rich.console.Console(width=100, color_system=None)
    with console.capture() as capture:
        console.print(stores.render(summary))
    return capture.get()


class SummaryTest(StoreTestCase):
    def test_is_store(self):
        self.assertFalse(stores.is_store(self.path))
        self.assertFalse(stores.is_store(self.folder))
        save_dataset(numbers(1), self.folder / "blob")
        self.assertFalse(stores.is_store(self.folder / "blob"))
        self.fill({"a": noise(0)})
        self.assertTrue(stores.is_store(self.path))
        self.path.write_bytes(self.path.read_bytes()[:5000])
        self.assertTrue(stores.is_store(self.path))

    def test_summary(self):
        with ClientStore(self.path, "a") as store:
            store.update(a=D.range(5), b=D.range(5), c=D.range(7), d=D.range(34), endless=D.range(1).repeat())
            for number in (1, 2, 3, 7):
                store.pin_round(number, ["a"])
        summary = stores.summary(self.path)
        self.assertEqual(json.loads(json.dumps(summary)), summary)
        examples = summary["examples"]
        self.assertEqual((summary["clients"], summary["rounds"]), (5, {"default": [1, 2, 3, 7]}))
        self.assertEqual((summary["format_version"], summary["size"]), (3, self.path.stat().st_size))
        self.assertEqual((examples["total"], examples["infinite"], examples["unknown"]), (51, 1, 0))
        self.assertEqual([bar["clients"] for bar in examples["histogram"]], [3, *[0] * 8, 1])
        for pattern in ("int64", r"1 to 3, 7 \(4 pinned\)", r"5 to 7 +3 +#{40}", r"32 to 34 +1 ", r"infinite +1 "):
            self.assertRegex(drawn(summary), pattern)

    def test_an_empty_store(self):
        self.fill({})
        self.assertRegex(drawn(stores.summary(self.path)), "clients +0")
        stores.verify(self.path, ())

    def test_text_from_the_file_is_shown_as_text(self):
        with ClientStore(self.path, "a") as store:
            store["a"] = D.from_tensors({"[red]field": 1})
            store.pin_round(0, ["a"], run="[/bold]\x1b[2J")
        text = drawn(stores.summary(self.path))
        self.assertIn("[red]field", text)
        self.assertIn("[/bold]", text)
        self.assertNotIn("\x1b", text)

    def test_verify_names_every_damaged_client(self):
        with ClientStore(self.path, "a") as store:
            store.update({name: noise(seed, 2**12) for seed, name in enumerate(["good", "bad", "gone"])})
            store.pin_round(3, ["gone", "good"])
        stores.verify(self.path, ())
        flip_a_bit(self.path, "bad")
        flip_a_bit(self.path, "gone")
        del self.open()["gone"]
        with self.assertRaisesRegex(CorruptDataError, "2 damaged clients: 'bad', 'gone' in round 3") as caught:
            stores.verify(self.path, ())
        self.assertNotIn("good", str(caught.exception))

    def test_verify_checks_the_stores_own_records(self):
        self.fill({"a": numbers(1)})
        sql(self.path, "UPDATE properties SET value = replace(value, 'int64', 'int32')")
        self.assertRaisesRegex(CorruptDataError, "element spec", stores.verify, self.path, ())
        sql(self.path, "UPDATE contents SET cardinality = 2")
        self.assertRaisesRegex(CorruptDataError, "cardinality", stores.verify, self.path, ())

    def test_verify_audits(self):
        self.fill({"reader": tf.data.TextLineDataset(__file__)})
        stores.verify(self.path, ["read_files"])
        self.assertRaisesRegex(NotAllowedError, "'reader'.*read_files", stores.verify, self.path, ())


if __name__ == "__main__":
    absltest.main()
