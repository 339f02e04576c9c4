"""Reads what earlier releases wrote in a form that today's code no longer writes.

The code here is frozen, like the files in `testdata/` that test it: what a release stored opens in every later one.

| format | read by |
|---|---|
| a blob of TensorFlow Federated 0.13.1 | `tff_blobs` |
| a blob of version 1 | today's reader, through `manifest.parse`; `version_1` rewrites it as version 2 |
| a store of version 1 | today's store; `version_1` rewrites its clients |
| a pickle | `_pickling`, whose functions never change |

Each format has a number of its own. Raise it whenever an older release could misread what the new one writes.

| format | its number |
|---|---|
| blob | `FORMAT_VERSION` in `_container/manifest.py` |
| pickle | none: add a function to `_pickling.py` |
| store | `PRAGMA user_version`, in `_store/sqlite/schema.py` |
| published store | `FORMAT_VERSION` in `_store/published/records.py` |
| JSON document | each node's `__version__`, in `_json/nodes.py` |
| Parquet's metadata | its `version`, in `_arrow/layout.py` |
| a seed's values | `LATEST_RULES` in `_graph/read/seeding/keys.py` |

To add a version of the blob, and likewise of the others:

1. First freeze examples of the present version: add a script beside `testdata/make_release_2.py`, run it on the oldest
and the newest TensorFlow, and read its files in `tests/releases/test_frozen.py`.
2. Raise `manifest.FORMAT_VERSION`, so that older readers ask for an upgrade. A new field that they may safely ignore
needs no new version, only a default in `manifest.parse`.
3. Move whatever only the old version needs into `version_N.py` here, as a function from the old form to today's. Call
it from the one place where that form is parsed, so that no other code has to know of it.
4. Describe the difference in docs/formats/blob.md, and the upgrade step in CHANGELOG.md.
"""
