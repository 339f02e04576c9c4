"""The ways in which fsspec's file systems differ: renames, caches, patterns, errors and retries."""

import contextlib
import errno
import os
import resource
import signal
import types
from unittest import mock

import fsspec
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization import arrays
from dataset_serialization._io import urls
from dataset_serialization._store.published.commit import Ledger
from tests.published import support
from tests.published.servers import ConditionalBucket, Server
from tests.store.processes import Child
from tests.store.support import noise, numbers
from tests.support import values


def error_with(kind=Exception, cause=None, **attributes):
    error = kind("failed")
    vars(error).update(attributes)
    error.__cause__ = cause
    return error


def fill_the_ledger():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
    with contextlib.closing(Ledger()) as ledger:
        try:
            ledger.add(((b"%d" % number, bytes(900)) for number in range(10_000)), {})
        except OSError as error:
            return str(error)


class FileSystemsTest(support.PublishedTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.dict(Server.files))

    def test_where_a_rename_does_not_replace_the_old_store_or_blob_stays(self):
        url = "hdfs-like://place"
        ds.publish_store(self.numbered(1), url)
        for _ in range(2):  # The second time, its shards are there already.
            with self.assertRaisesRegex(FileExistsError, "cannot replace a file in one step"):
                ds.publish_store(self.numbered(1, offset=5), url, overwrite=True)
        self.assertEqual(self.values_at(url), {"0": 0})
        ds.save_dataset(numbers(1), "hdfs-like://blob")
        self.assertRaisesRegex(FileExistsError, "one step", ds.save_dataset, numbers(2), "hdfs-like://blob")
        self.assertEqual(values(ds.load_dataset("hdfs-like://blob")), [1])
        self.assertNotRegex(" ".join(Server.files), "partial|commit|tmp")

    def test_a_zonal_bucket_never_shows_a_part_of_a_blob(self):
        url, options = "zonal-bucket://blob", {"compression": "deflate", "max_serialized_size_bytes": 2**16}
        ds.save_dataset(numbers(1), url)
        self.assertRaises(ds.SizeLimitError, ds.save_dataset, noise(0, 2**14), url, **options)
        self.assertEqual((values(ds.load_dataset(url)), list(Server.files)), ([1], ["blob"]))

    @parameterized.parameters("memory://{}", "dir::memory://{}", "simplecache::memory://{}", "file://{}")
    def test_a_url_is_no_pattern(self, form):
        url, neighbour = (form.format(f"{self.folder}/{name}") for name in ("lr[0.1]*", "lr0"))
        ds.publish_store(self.numbered(1, offset=7), neighbour)
        for offset in 0, 5:
            ds.publish_store(self.numbered(1, offset), url, overwrite=True)
            self.assertEqual(self.values_at(url), {"0": offset})
            ds.save_dataset(numbers(offset), f"{url}/blob?.zip", storage_options={})
            self.assertEqual(values(ds.load_dataset(f"{url}/blob?.zip", storage_options={})), [offset])
        self.assertEqual(self.values_at(neighbour), {"0": 7})

    @parameterized.parameters("simplecache", "filecache")
    def test_a_cache_holds_the_data_and_never_the_root(self, cache):
        url, reach = f"{cache}::{self.url}", {"storage_options": {cache: {"cache_storage": f"{self.folder}/cache"}}}
        for offset in 0, 5:
            ds.publish_store(self.numbered(30, offset), self.place, overwrite=True)
            store = ds.ClientStore(url, **reach)
            cohort = store.cohort(0, list(store)[::2])
            self.assertEqual(values(cohort["0"])[0]["value"], [offset])
        read = []
        with support.watching(before=lambda operation, path: read.append(os.path.basename(path))):
            self.assertLen(values(ds.ClientStore(url, **reach)["1"]), 2)
        self.assertEqual(set(read), {"store-root"})

    @parameterized.parameters({}, {"config_kwargs": {"read_timeout": 3}})
    def test_configured_options_of_s3_are_kept(self, **given):
        configured = {"signature_version": "s3", "proxies": {"http": "http://127.0.0.1:9"}}
        self.enter_context(mock.patch.dict(fsspec.config.conf, s3={"config_kwargs": configured}))
        self.enter_context(mock.patch.object(fsspec, "get_filesystem_class", return_value=ConditionalBucket))
        connect = self.enter_context(mock.patch.object(fsspec.core, "url_to_fs", return_value=(Server(), "place")))
        urls.Endpoint("s3://place", given)
        expected = {"max_pool_connections": 64, **given.get("config_kwargs", configured)}
        connect.assert_called_once_with("s3://place", config_kwargs=expected)

    @parameterized.named_parameters(
        ("403 from gcsfs", OSError("Forbidden: b/bucket/o\nno access"), PermissionError),
        ("429 from gcsfs", error_with(code=429), ConnectionError),
        ("503 from aiohttp", error_with(FileNotFoundError, error_with(status=503)), ConnectionError),
        ("500 from requests", error_with(OSError, response=types.SimpleNamespace(status_code=500)), ConnectionError),
        (
            "SlowDown from s3fs",
            error_with(OSError, error_with(response={"ResponseMetadata": {"HTTPStatusCode": 503}})),
            ConnectionError,
        ),
        ("400", error_with(status=400), OSError),
    )
    def test_each_answer_has_its_error_and_only_a_passing_one_is_retried(self, answer, expected):
        def fail(operation, path):
            if operation == "read" and failures:
                raise failures.pop()

        ds.publish_store(self.numbered(1), self.url)
        ds.save_dataset(numbers(1), blob := f"{self.url}.zip")
        clients = arrays.open_store(self.url)
        for read in lambda: clients["0"], lambda: arrays.open_store(self.url), lambda: ds.load_dataset(blob):
            failures = [answer] * 4
            with support.watching(before=fail):
                with self.assertRaises(OSError) as caught:
                    read()
                self.assertIs(type(caught.exception), expected)
                self.assertEqual(not failures, expected is ConnectionError)
                if expected is ConnectionError:
                    failures = [answer] * 3
                    read()

    def test_a_transfer_that_ends_early_is_retried(self):
        ds.publish_store(self.numbered(2), self.url)
        cuts = iter([1, 1, 0] * 20)
        with support.watching(after=lambda data: data[: len(data) - next(cuts)]):
            self.assertEqual(self.values_at(self.url), {"0": 0, "1": 1})

    def test_a_full_temporary_disk(self):
        self.assertRegex(Child(fill_the_ledger).result(), f"Errno ({errno.ENOSPC}|{errno.EIO}).*temporary disk.*TMPDIR")


if __name__ == "__main__":
    absltest.main()
