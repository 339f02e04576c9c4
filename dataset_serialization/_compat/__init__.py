"""Reads what earlier releases wrote in a form that today's code no longer writes.

The code here is frozen, like the files in `testdata/` that test it: what a release stored opens in every later one.

| format | read by |
|---|---|
| a blob of TensorFlow Federated 0.13.1 | `tff_blobs` |
| a blob of version 1 | today's reader, through `manifest.parse`; `version_1` rewrites it as version 2 |
| a store of version 1 | today's store; `version_1` rewrites its clients |
| a pickle | `_pickling`, whose functions never change |

To add a version of the blob:

1. First freeze examples of the present version: add a script beside `testdata/make_release_2.py`, run it on the oldest
and the newest TensorFlow, and read its files in `tests/releases/test_frozen.py`.
2. Raise `manifest.FORMAT_VERSION`, so that older readers ask for an upgrade. A new field that they may safely ignore
needs no new version, only a default in `manifest.parse`.
3. Move whatever only the old version needs into `version_N.py` here, as a function from the old form to today's. Call
it from the one place where that form is parsed, so that no other code has to know of it.
4. Describe the difference in docs/format.md, and the upgrade step in CHANGELOG.md.
"""
