"""The order of writes and syncs, as strace sees it: whatever a call has written is on the disk when it returns."""

import collections
import os
import pathlib
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple

from absl.testing import absltest, parameterized

from tests import support

SCRIPT = """
import os, numpy as np, tensorflow as tf, dataset_serialization as ds
from dataset_serialization._cli import stores
from dataset_serialization._store.sqlite import session

def returned(call):
    os.access(f"/returned/{call}", os.F_OK)

one = lambda name="0": tf.data.Dataset.from_tensor_slices(np.array([int(name)]))
many = [str(number) for number in range(100)]
returned("import")
store = ds.ClientStore("store", "a"); returned("create")
store["first"] = one(); returned("first write")
store["a"] = one(); returned("set")
store.update((name, one(name)) for name in many); returned("update")
store.add_partitioned(np.arange(100, 1000), lambda x: x); returned("add_partitioned")
store.pin_round(0, ["a"]); returned("pin_round")
store.metadata = {"a": 1}; returned("metadata")
del store["a"]; returned("delete")
session.LOG_BYTES, usual = 0, session.LOG_BYTES
store["b"] = one(); returned("fold")
session.LOG_BYTES = usual
store.compact(); returned("compact")
ds.build_store("store", [f"0{name}" for name in many], one, resume=True); returned("build beside a reader")
store.close(); returned("close")
ds.build_store("built", many, one); returned("build_store")
stores.convert("built", "converted", None); returned("convert")
ds.publish_store("built", "published"); returned("publish")
ds.publish_store("store", "published", overwrite=True); returned("overwrite")
ds.save_dataset(one(), "blob"); returned("save_dataset")
"""
KINDS = {
    "write": ("write", "pwrite64", "writev", "ftruncate"),
    "sync": ("fsync", "fdatasync"),
    "rename": ("rename", "renameat", "renameat2", "link", "linkat"),
    "remove": ("unlink", "unlinkat"),
    "open": ("openat",),
    "returned": ("access", "faccessat", "faccessat2"),
}


class Event(NamedTuple):
    kind: str
    path: str
    target: str = ""


def trace(folder):
    """Returns what each call of the script did to the files in the folder."""
    kind_of = {call: kind for kind, calls in KINDS.items() for call in calls}
    output = folder / "trace"
    command = ["strace", "-f", "--seccomp-bpf", "-y", "-s0", "-o", output, "-e", "trace=?" + ",?".join(kind_of)]
    environment = {**os.environ, "PYTHONPATH": str(support.ROOT)}
    done = subprocess.run([*command, sys.executable, "-c", SCRIPT], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    calls, events = {}, []
    for call, rest in re.findall(r"^\d+ +(\w+)\((.*)", output.read_text(), re.MULTILINE):
        kind = kind_of[call]
        paths = re.findall(r"^\d+<(.*?)>" if kind in ("write", "sync") else r'"(.*?)"', rest)
        if kind == "returned":
            if paths[0].startswith("/returned/"):
                calls[paths[0].removeprefix("/returned/")], events = events, []
            continue
        if not paths or not paths[0].startswith(str(folder)) or " = -1" in rest or paths[0].endswith("-shm"):
            continue  # The index is built anew after a power cut.
        cuts_folded_log = call == "ftruncate" and paths[0].endswith("-wal")
        if not cuts_folded_log and (kind != "open" or "O_CREAT" in rest):
            events.append(Event(kind, *(os.path.relpath(path, folder) for path in paths)))
    return calls


def parent(path):
    return os.path.dirname(path) or "."


@absltest.skipIf(sys.platform != "linux", "strace is Linux's.")
class SyncTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        with tempfile.TemporaryDirectory() as folder:
            cls.calls = trace(pathlib.Path(folder).resolve())

    def syncs(self, call):
        return [event.path for event in self.calls[call] if event.kind == "sync"]

    def test_one_sync_for_each_call(self):
        for call in "set", "update", "add_partitioned", "pin_round", "metadata", "delete":
            self.assertEqual(self.syncs(call), ["store-wal"], call)
        for call in "build_store", "build beside a reader":
            self.assertBetween(len(self.syncs(call)), 1, 20, call)

    def test_every_write_and_every_name_is_synced_in_time(self):
        unsynced, new_names, seen = set(), set(), collections.Counter()
        existing = set()
        for call, events in self.calls.items():
            for kind, path, target in events:
                seen[kind] += 1
                if kind == "write":
                    if path.endswith("-wal"):  # A log starts again only once what was folded is safe.
                        self.assertNotIn(path.removesuffix("-wal"), unsynced, call)
                    else:
                        self.assertNotIn(f"{path}-wal", unsynced | new_names, call)
                    unsynced.add(path)
                elif kind == "sync":
                    unsynced.discard(path)
                    new_names -= {name for name in new_names if parent(name) == path}
                elif kind == "open" and path not in existing:
                    existing.add(path)
                    new_names.add(path)
                elif kind == "rename":
                    self.assertNotIn(path, unsynced, call)
                    if target.endswith("store-root"):  # All that it leads to comes first.
                        self.assertEmpty(new_names - {path}, call)
                    new_names = (new_names | {target}) - {path}
                elif kind == "remove":
                    self.assertNotIn(re.sub("-(wal|journal)$", "", path), unsynced, call)
                    self.assertNotIn("published/store-root", new_names, call)
                    existing.discard(path)
                    new_names.discard(path)
            self.assertEmpty(unsynced | new_names, call)
        self.assertCountEqual(seen, ["write", "sync", "open", "rename", "remove"])


if __name__ == "__main__":
    absltest.main()
