"""One S3 server and one Dask cluster for all the checks."""

import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import socket
import tempfile
import uuid

import dask
import fsspec

from examples import cluster_demo
from examples.s3_server import BUCKET, S3Server
from tests.published import support

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run these with `make test-cluster`."
running = contextlib.ExitStack()


@functools.cache
def server():
    return running.enter_context(S3Server(running.enter_context(tempfile.TemporaryDirectory())))


@functools.cache
def quick_processes():
    """Returns a context whose processes are forked from one that has imported TensorFlow, but has never run it."""
    server()  # They inherit the environment that it sets.
    context = multiprocessing.get_context("forkserver")
    writers = [f"dataset_serialization._store.datasets.{name}" for name in ("building", "copying")]
    context.set_forkserver_preload(["distributed", "s3fs", "tests.cluster.check_kills", *writers])
    multiprocessing.forkserver.ensure_running()
    return context


@functools.cache
def dask_cluster():
    quick_processes()
    running.enter_context(dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}))
    return running.enter_context(cluster_demo.start_dask(running.enter_context(tempfile.TemporaryDirectory())))


class ClusterTestCase(support.PublishedTestCase):
    """Attributes: url: a new place on the server. reach: the keywords that reach it."""

    def setUp(self):
        super().setUp()
        self.url, self.reach = f"s3://{BUCKET}/{uuid.uuid4().hex}", {"storage_options": server().storage_options}

    def rows(self):
        return support.rows_of(self.url, **self.reach)

    def names(self):
        s3 = fsspec.filesystem("s3", **server().storage_options, use_listings_cache=False)
        return [path.rpartition("/")[2] for path in s3.find(self.url)]
