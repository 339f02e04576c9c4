"""Runs this folder's checks, and all that they start, in a network namespace that has only loopback."""

import pathlib
import sys

from examples import loopback_only

if __name__ == "__main__":
    loopback_only.enter()
    import pytest

    folder = str(pathlib.Path(__file__).parent)
    try:
        sys.exit(pytest.main([folder, "-o", "python_files=check_*.py", "-p", "no:cacheprovider", *sys.argv[1:]]))
    finally:
        from tests.cluster import support  # Not earlier, since pytest must be the first to import its plugins.

        support.running.close()
