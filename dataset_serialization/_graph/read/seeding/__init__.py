"""The reader's `seed`, `shard` and `skip`, as rewrites of a `Pipeline`. They start in `rewrite.py`."""
