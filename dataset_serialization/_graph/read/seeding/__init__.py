"""The rewrite for the reader's `seed`. It starts in `rewrite.py`."""
