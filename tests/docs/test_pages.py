"""Every example in the README and the docs runs, and every link leads somewhere."""

import contextlib
import re
import runpy

from absl.testing import absltest, parameterized

from tests import pages, support

_UNMARKED = re.compile(r"(?<!-->\n)```python")  # A block below a comment is run by the test or target that it names.
WITH_EXAMPLES = {str(page.relative_to(pages.ROOT)) for page in pages.PAGES if _UNMARKED.search(page.read_text())}
NEEDS_TFF, STARTS_WORKERS = "docs/federated.md", "docs/shipping.md"


class DocsTest(support.TestCase):
    @parameterized.parameters(*sorted(WITH_EXAMPLES - {NEEDS_TFF, STARTS_WORKERS}))
    def test_examples(self, page):
        """They hold their own assertions."""
        with contextlib.chdir(folder := self.folder()):
            runpy.run_path(str(pages.write_script(page, folder)))

    def test_examples_with_workers(self):
        folder = self.folder()
        result = support.python(pages.write_script(STARTS_WORKERS, folder), cwd=folder)
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_links(self):
        for page in pages.PAGES:
            for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
                if name.startswith("https://"):
                    continue
                headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (name or page.name)).read_text())
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                self.assertIn(anchor, ["", *anchors], f"{page.name} -> {name}")


if __name__ == "__main__":
    absltest.main()
