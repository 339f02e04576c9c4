"""Runs the docs' example of the tf.data service, whose servers listen on every interface, with only loopback."""

import runpy
import tempfile

from examples import loopback_only
from tests import pages

if __name__ == "__main__":
    loopback_only.enter()
    with tempfile.TemporaryDirectory() as folder:
        runpy.run_path(str(pages.write_script("docs/recipes.md", folder, marked="make test-service")))
    print("The service served the restored pipeline.")
