"""Damage, failed requests, kills and other writers."""

import contextlib
import functools
import itertools
import os
import pickle
import shutil
import sys
import traceback
from unittest import mock

import fsspec
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import arrays
from dataset_serialization._store import opening
from dataset_serialization._store.datasets import verification
from dataset_serialization._store.published import records, shards
from tests.command import test_command
from tests.published import support
from tests.store.support import flip_a_bit, numbers
from tests.support import values

OLD, NEW = {str(n): n for n in range(4)}, {str(n): n + 10 for n in range(5)}


def fail_with(error, at="read"):
    def before(operation, path):
        if operation == at:
            raise error

    return before


class Killed(BaseException):
    pass


class DamageTest(support.PublishedTestCase):
    def verify(self):
        verification.verify(opening.open_source(self.place), None)

    def test_every_changed_byte_is_found_and_never_read_as_data(self):
        store = self.numbered(2)
        store.metadata = {"a": 1}
        store.pin_round(0, ["1"])
        ds.publish_store(store, self.place)
        self.verify()
        for path in self.place.iterdir():
            sound = path.read_bytes()
            for position in range(len(sound)):
                path.write_bytes(sound[:position] + bytes([sound[position] ^ 4]) + sound[position + 1 :])
                with contextlib.suppress(ds.CorruptDataError):
                    self.assertEqual(self.values_at(self.place), {"0": 0, "1": 1})
                self.assertRaises(ds.CorruptDataError, self.verify)
            for changed in b"", sound[:-1], sound + b"\0":
                path.write_bytes(changed)
                self.assertRaises(ds.CorruptDataError, self.verify)
            path.write_bytes(sound)

    def test_sound_client_in_the_place_of_another(self):
        ds.publish_store(self.numbered(2), self.place)
        ds.publish_store(self.numbered(2, offset=10), self.folder / "other")
        shutil.copy(*self.folder.glob("other/shard-*"), *self.place.glob("shard-*"))
        self.assertRaisesRegex(ds.CorruptDataError, "client '0'.*shard-", self.values_at, self.place)

    def test_damaged_client_is_not_published(self):
        self.fill({"a": numbers(1, 2)})
        flip_a_bit(self.path, "a")
        self.assertRaisesRegex(ds.CorruptDataError, "'a'", ds.publish_store, self.path, self.place)
        self.assertEmpty(os.listdir(self.place))

    def test_newer_format(self):
        self.place.mkdir()
        (self.place / "store-root").write_bytes(records.signed(b'{"format_version": 3}'))
        self.assertRaisesRegex(ds.SerializationError, "Upgrade", ds.ClientStore, self.place)

    def test_each_cause_has_its_own_error(self):
        self.assertRaisesRegex(FileNotFoundError, "No published store", ds.ClientStore, self.url)
        self.assertRaisesRegex(FileNotFoundError, "No published store", arrays.open_store, self.folder)
        ds.publish_store(self.numbered(2), self.url)
        lost = type("EndpointConnectionError", (Exception,), {})
        with support.watching() as traffic, arrays.open_store(self.url) as clients:
            for cause, expected in [
                (PermissionError("no"), PermissionError),
                (lost(), ConnectionError),
                (TimeoutError(), ConnectionError),
                (RuntimeError("busy"), OSError),
            ]:
                traffic.before = fail_with(cause)
                for call in lambda: clients["0"], lambda: ds.ClientStore(self.url):
                    with self.assertRaises(OSError) as caught:
                        call()
                    self.assertIs(type(caught.exception), expected)
            traffic.before, traffic.after = fail_with(None, "never"), lambda data: data[:-1]
            self.assertRaises(ConnectionError, clients.__getitem__, "0")
            self.assertRaises(ConnectionError, ds.ClientStore, self.url)
            traffic.after = lambda data: data
            self.assertLen(clients["0"], 2)
            next(self.place.glob("shard-*")).unlink()
            self.assertRaisesRegex(ds.CorruptDataError, "missing.*shard-", clients.__getitem__, "1")

    @parameterized.parameters(("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"))
    def test_missing_library_gives_the_install_command(self, protocol, module, extra):
        with mock.patch.object(fsspec, "get_filesystem_class", side_effect=ImportError(module)):
            command = rf'In a clone .* pip install "\.\[{extra}\]"'
            self.assertRaisesRegex(ImportError, command, ds.ClientStore, f"{protocol}://bucket/store")

    def test_missing_beam_gives_the_install_command(self):
        with mock.patch.dict(sys.modules, apache_beam=None):
            self.assertRaisesRegex(ImportError, r'In a clone .* pip install "\.\[beam\]"', getattr, ds, "beam")

    @parameterized.parameters("pass-word", "pass/word", "pass@word")
    def test_credentials_are_in_no_message_repr_or_file(self, password):
        secrets = [password, "top-secret", "nested-token"]
        url, options = f"watched://me:{password}@host{self.place}", {"secret": secrets[1], "more": {"t": secrets[2]}}
        strip = classmethod(lambda cls, path: "/" + str(path).rpartition("@")[2].partition("/")[2])
        self.enter_context(mock.patch.object(support.Watched, "_strip_protocol", strip))
        with support.watching() as traffic:
            ds.publish_store(self.numbered(2), url, storage_options=options)
            store = ds.ClientStore(url, storage_options=options)
            self.assertLen(values(pickle.loads(pickle.dumps(store))["1"]), 2)
            self.assertEqual(traffic.options[-1], options)
            texts = [repr(store), repr(store.subset([])), repr(arrays.open_store(url, storage_options=options))]
            texts += [*test_command.run("verify", url, url + "/none")[1:], *test_command.run("inspect", url)[1:]]
            texts += [path.read_text("latin-1") for path in self.place.iterdir()]
            traffic.before = fail_with(PermissionError(f"{url} with {options}"))
            publish = functools.partial(ds.publish_store, self.numbered(1), url, storage_options=options)
            for call in lambda: store["0"], store.clear, publish, lambda: ds.build_store(url, [], numbers):
                with self.assertRaises((OSError, ValueError)) as caught:
                    try:
                        call()
                    except Exception as error:
                        texts += traceback.format_exception(error)
                        raise
                texts.append(repr(caught.exception))
        for secret in secrets:
            self.assertNotIn(secret, "".join(texts))


class OverwriteTest(support.PublishedTestCase):
    def test_store_is_replaced_only_on_request_and_other_files_stay(self):
        ds.publish_store(self.numbered(4), self.url)
        new = self.numbered(5, offset=10)
        self.assertRaisesRegex(FileExistsError, "overwrite=True", ds.publish_store, new, self.url)
        (self.place / "shard-notes").write_text("mine")
        ds.publish_store(new, self.url, overwrite=True)
        ds.publish_store(self.url, self.url, overwrite=True)
        self.assertEqual((self.values_at(self.url), len(os.listdir(self.place))), (NEW, 4))
        self.assertEqual((self.place / "shard-notes").read_text(), "mine")

    def test_writer_that_may_not_delete_is_warned(self):
        ds.publish_store(self.numbered(4), self.url)
        with support.watching(before=fail_with(PermissionError(), "rm")), self.assertWarnsRegex(UserWarning, "stay"):
            ds.publish_store(self.numbered(5, offset=10), self.url, overwrite=True)
        self.assertEqual(self.values_at(self.url), NEW)

    def test_place_that_holds_other_things_is_refused(self):
        store = self.numbered(1)
        for place in self.folder, self.folder / "1-0.store":
            self.assertRaises(FileExistsError, ds.publish_store, store, place, overwrite=True)
        self.assertRaisesRegex(TypeError, "whole", ds.publish_store, store.subset([]), self.place)

    def test_reader_gets_its_version_or_an_error(self):
        ds.publish_store(self.numbered(4), self.url)
        store = ds.ClientStore(self.url)
        pickled, first = pickle.dumps(store), store["1"]
        read_at_once, lazy = store.pooled(), store.preprocess(lambda client: client.take(9)).pooled()
        old_elements = [element for client in store.values() for element in values(client)]
        ds.publish_store(self.numbered(5, offset=10), self.url, overwrite=True)
        self.assertEqual((len(store), values(first)[0]), (4, {"value": [1]}))
        for reader in store, pickle.loads(pickled):
            self.assertRaisesRegex(RuntimeError, "replaced.*Open it again", reader.__getitem__, "2")
        self.assertRaisesRegex(Exception, "replaced.*Open it again", values, lazy)
        self.assertEqual(values(read_at_once), old_elements)

    def test_kill_at_each_step_leaves_the_old_store_or_the_new(self):
        old, new, outcomes = self.numbered(4), self.numbered(5, offset=10), []
        self.enter_context(mock.patch.object(shards, "MOST_CLIENTS", 3))
        for step in itertools.count():
            ds.publish_store(old, self.url, overwrite=True)
            self.assertLen(os.listdir(self.place), 4)  # What the last kill left is gone.
            count = itertools.count()

            def die(operation, path, step=step, count=count):
                if next(count) >= step:  # Nothing works afterwards, so nothing is cleaned up.
                    raise Killed

            with support.watching(before=die), contextlib.suppress(Killed):
                ds.publish_store(new, self.url, overwrite=True)
                break
            outcomes.append([OLD, NEW].index(self.values_at(self.url)))
        self.assertEqual((outcomes, set(outcomes)), (sorted(outcomes), {0, 1}))


if __name__ == "__main__":
    absltest.main()
