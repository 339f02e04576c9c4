"""The figures of published stores. `make bench-published` runs all parts; their names choose some."""

from examples import loopback_only

if __name__ == "__main__":
    loopback_only.enter()  # For the S3 server, before any library starts a thread.

import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import pathlib
import socket
import socketserver
import sys
import tempfile
import threading
import time

import fsspec
import numpy as np
import psutil
from fsspec.implementations.local import LocalFileSystem

import dataset_serialization as ds
from benchmarks.measuring import medians, report, resident_megabytes
from dataset_serialization import arrays
from dataset_serialization._io import urls
from dataset_serialization._options import WriterOptions
from dataset_serialization._rows.form import Form
from dataset_serialization._rows.table import Table
from dataset_serialization._store.core import stored_rows
from dataset_serialization._store.published import building
from examples.s3_server import BUCKET, S3Server

COHORT, DELAY = 50, 0.03
SPEC = {"type": "tensor", "dtype": "float32", "shape": [8]}


class Remote(LocalFileSystem):
    """The local disk, which counts its requests and can delay them."""

    protocol, sizes, delay = "remote", [], 0.0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("remote://"))

    def cat_file(self, path, start=None, end=None):
        time.sleep(self.delay)
        data = super().cat_file(path, start, end)
        self.sizes.append(len(data))
        return data


fsspec.register_implementation("remote", Remote)


def fetched(work):
    Remote.sizes.clear()
    work()
    return len(Remote.sizes), sum(Remote.sizes)


@functools.cache
def rows_format():
    return stored_rows.for_spec(SPEC, Form(SPEC).leaves)


def encode(rows, client_id, spec):
    """What a worker of `build_store` does, without TensorFlow, which would take a millisecond for each client."""
    values = np.full((rows, 8), int(client_id.removeprefix("user-")), np.float32)
    return SPEC, rows_format().write(Table.of_arrays([values]), WriterOptions())


def drive(place, clients, rows):
    """Runs the driver of `build_store`. Returns the megabytes that it grew by, at most."""
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as workers:
        location, peak, done = urls.Endpoint(str(place)), [resident_megabytes()], threading.Event()

        def watch():
            while not done.wait(0.01):
                peak.append(psutil.Process().memory_info().rss / 1e6)

        threading.Thread(target=watch).start()
        ids = (f"user-{number}" for number in range(clients))
        building.build(location, ids, functools.partial(encode, rows), workers, False, 64, lambda count: None)
        done.set()
    return max(peak) - peak[0]


def million(folder):
    for clients, rows in (1000, 10), (1000, 2**15), (10**5, 10), (10**6, 10):
        place = folder / f"{clients}-{rows}"
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as driver:
            grown = driver.submit(drive, place, clients, rows).result()
        what = f"driver, {clients:,} clients of {rows * 32:,} bytes"
        report(what, f"{grown:.1f} MB more", "at most 200 bytes a client" * (clients >= 10**5))
    index = next(place.glob("index-*")).stat().st_size
    report("index", f"{index / clients:.1f} bytes a client; {len(list(place.glob('shard-*')))} shards")
    url = f"remote://{place}"
    requests, size = fetched(lambda: arrays.open_store(url)["user-765432"])
    report(
        "open a million clients and read one", f"{size - 320:,} bytes more; {requests} requests", "under 1 MB; 100 kB"
    )
    store = arrays.open_store(url)

    def read_cohort():
        return list(store.subset(store.sample(COHORT, 0)).values())

    requests, size = fetched(read_cohort)
    report("a cohort of 50 x 320 bytes, cold", f"{size:,} bytes; {requests} requests")
    requests, size = fetched(read_cohort)
    report("the same with a warm index", f"{size / (COHORT * 320):.3f} times; {requests} requests", "at most 1.1")


def filled(folder, rows, width, clients=2000):
    path, place = folder / f"{rows}.store", folder / f"{rows}"
    if not path.exists():
        values = np.random.default_rng(0).random((clients * rows, width), np.float32)
        with ds.ClientStore(path, "w") as store:
            store.add_partitioned({"id": np.arange(len(values)) // rows, "x": values}, "id", drop_key=True)
        ds.publish_store(path, place)
    return path, place


def ways_to_read(url, **reach):
    """Each draws a new cohort on each call."""
    store, clients, numbers = ds.ClientStore(url, **reach), arrays.open_store(url, **reach), itertools.count()
    return {
        "cohort": lambda: store.cohort(0, store.sample(COHORT, next(numbers))),
        "cohort, singly": lambda: [store.cohort(0, [name]) for name in store.sample(COHORT, next(numbers))],
        "arrays": lambda: list(clients.subset(clients.sample(COHORT, next(numbers))).values()),
        "arrays, singly": lambda: [clients[name] for name in clients.sample(COHORT, next(numbers))],
    }


def disk(folder):
    for rows, width in (100, 784), (10, 8):
        both = dict(zip(("SQLite", "folder"), map(ways_to_read, filled(folder, rows, width)), strict=True))
        for way in "cohort", "arrays":
            local, published = medians({kind: both[kind][way] for kind in both}, rounds=15).values()
            figure = f"{published / local:.2f} ({published * 1e3:.1f} ms / {local * 1e3:.1f} ms)"
            report(f"{way} of {rows} x {width}, folder / SQLite", figure, "at most 1.2; 1")


class Delaying(socketserver.BaseRequestHandler):
    """Passes a connection on to the S3 server, and holds back each request."""

    def handle(self):
        def pump(source, target, delay):
            with contextlib.suppress(OSError):
                while data := source.recv(2**20):
                    time.sleep(delay)
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        with socket.create_connection(self.server.behind) as behind:
            for end in behind, self.request:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pump, args=(behind, self.request, 0), daemon=True).start()
            pump(self.request, behind, DELAY)


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128


def report_delayed(where, url, **reach):
    times = medians(ways_to_read(url, **reach), rounds=3)
    for way in "cohort", "arrays":
        together, singly = times[way], times[f"{way}, singly"]
        figure = f"{singly / together:.1f} ({singly * 1e3:,.0f} ms / {together * 1e3:.0f} ms)"
        report(f"{way}, 30 ms a request, {where}", figure, "8 times faster; 25")


def latency(folder):
    path, place = filled(folder, 100, 784)
    Remote.delay = DELAY
    report_delayed("folder", f"remote://{place}")
    Remote.delay = 0.0
    with S3Server(str(folder)) as server, Proxy(("127.0.0.1", 0), Delaying) as proxy:
        ds.publish_store(path, url := f"s3://{BUCKET}/store", storage_options=server.storage_options)
        proxy.behind = "127.0.0.1", int(server.storage_options["endpoint_url"].rpartition(":")[2])
        serving = multiprocessing.get_context("fork").Process(target=proxy.serve_forever, daemon=True)
        serving.start()
        options = {**server.storage_options, "endpoint_url": f"http://127.0.0.1:{proxy.server_address[1]}"}
        report_delayed("S3", url, storage_options=options)
        serving.kill()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (million, disk, latency)}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            parts[name](pathlib.Path(scratch))
