"""Settings for a run under pytest."""

import gc


def pytest_collection_finish():
    """Takes what has been imported out of the garbage collector's sight, which else walks all of it again and again."""
    gc.collect()
    gc.freeze()
