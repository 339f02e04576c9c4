"""A published store behind a web server, which fsspec reads with aiohttp."""

import http.server
import os
import re
import threading

import dataset_serialization as ds
from tests import support as shared
from tests.published import support

FORKING_READER = """
import gc, os, sys
from dataset_serialization import arrays
clients = arrays.open_store(sys.argv[1])
clients["0"]
for leave in os._exit, sys.exit:
    if not os.fork():
        value = clients["1"][0]["value"][0]
        gc.collect()
        leave(int(value))
    print(os.waitstatus_to_exitcode(os.wait()[1]), clients["2"][0]["value"][0], flush=True)
"""


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves ranges of local files, and first answers with each of the server's `failures`."""

    protocol_version = "HTTP/1.1"  # Connections stay open, so a forked child inherits them.

    def do_GET(self):
        status, body = 404, b""
        if self.server.failures:
            status = self.server.failures.pop()
        elif os.path.isfile(self.path):
            with open(self.path, "rb") as file:
                status, body = 200, file.read()
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                body = body[int(wanted[1]) : int(wanted[2]) + 1]
                status = 206 if body else 416
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class HttpTest(support.PublishedTestCase):
    def setUp(self):
        super().setUp()
        self.server = self.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        self.server.failures = []
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        self.addCleanup(self.server.shutdown)
        self.url = f"http://127.0.0.1:{self.server.server_port}{self.place}"
        ds.publish_store(self.numbered(3), self.place)

    def test_each_answer_has_its_own_error(self):
        self.server.failures = [429, 500, 503]
        self.assertEqual(self.values_at(self.url), {"0": 0, "1": 1, "2": 2})
        for status, expected in (429, ConnectionError), (503, ConnectionError), (403, PermissionError):
            self.server.failures = [status] * 9
            self.assertRaises(expected, self.values_at, self.url)
        self.server.failures = []
        self.assertRaises(FileNotFoundError, self.values_at, f"{self.url}/none")
        for name in next(self.place.glob("shard-*")), self.place / "store-root":
            name.write_bytes(b"")
            self.assertRaises(ds.CorruptDataError, self.values_at, self.url)

    def test_a_forked_reader_leaves_its_parents_connections_alone(self):
        done = shared.python("-c", f"import signal; signal.alarm(20)\n{FORKING_READER}", self.url)
        self.assertEqual(done.stdout, "1 2\n1 2\n", done.stderr)
