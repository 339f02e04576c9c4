"""Every example in the README and the docs runs, every link leads somewhere, and every argument there exists."""

import ast
import collections
import contextlib
import inspect
import re
import runpy

import tensorflow as tf
from absl.testing import absltest, parameterized

from tests import pages, support
from tests.releases.public_names import public_things

_UNMARKED = re.compile(r"(?<!-->\n)```python")  # A block below a comment is run by the test or target that it names.
WITH_EXAMPLES = {str(page.relative_to(pages.ROOT)) for page in pages.PAGES if _UNMARKED.search(page.read_text())}


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def parameters_by_name():
    """Returns the parameters of each public call, under the last part of its name. Some calls share a name."""
    found = collections.defaultdict(list)
    for label, value in public_things():
        if callable(value) and not (isinstance(value, type) and issubclass(value, Exception)):
            parameters = inspect.signature(value).parameters
            found[label.rpartition(".")[2]].append([name for name in parameters if name not in ("self", "cls")])
    return found


def fits(call, parameters):
    """Tells whether each argument that is written as a name, or given by keyword, has that name in the signature."""
    names = [(place, each.id) for place, each in enumerate(call.args) if isinstance(each, ast.Name)]
    if len(call.args) > len(parameters) or any(parameters[place] != name for place, name in names):
        return False
    return all(keyword.arg in parameters for keyword in call.keywords)


def wrong_arguments(text):
    """Returns the pieces of inline code, such as `f(x)` or `x=1`, that name an argument which does not exist."""
    calls = parameters_by_name()
    keywords = {name for signatures in calls.values() for parameters in signatures for name in parameters}
    for stage in tf.data.Dataset.shuffle, tf.data.Dataset.interleave:
        keywords.update(inspect.signature(stage).parameters)
    wrong = []
    for code in re.findall(r"`([^`]+)`", text):
        if (keyword := re.fullmatch(r"(?s)([a-z_]+)=.*(?<!/)", code)) and keyword[1] not in keywords:
            wrong.append(code)
        elif (called := re.fullmatch(r"(?s)([\w.]*\.)?(\w+)\(.*\)", code)) and called[2] in calls:
            call = ast.parse(code, mode="eval").body
            if not any(fits(call, parameters) for parameters in calls[called[2]]):
                wrong.append(code)
    return wrong


class DocsTest(support.TestCase):
    @parameterized.parameters(*sorted(WITH_EXAMPLES))
    def test_examples(self, page):
        """They hold their own assertions."""
        with contextlib.chdir(folder := self.folder()):
            runpy.run_path(str(pages.write_script(page, folder)))

    def test_example_with_workers(self):
        folder = self.folder()
        result = support.python(pages.write_script("docs/guides/shipping.md", folder, "starts workers"), cwd=folder)
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_links(self):
        for page in [*pages.PAGES, pages.ROOT / "CHANGELOG.md"]:
            for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose(page)):
                if name.startswith("https://"):
                    continue
                target = page.parent / (name or page.name)
                self.assertTrue(target.is_file(), f"{page.name} -> {name}")
                if anchor:
                    headings = re.findall(r"(?m)^#+ (.*)", prose(target))
                    anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                    self.assertIn(anchor, anchors, f"{page.name} -> {name}")

    def test_names_of_arguments(self):
        wrong = {page.name: found for page in pages.PAGES if (found := wrong_arguments(prose(page)))}
        self.assertEqual(wrong, {})

    def test_a_wrong_name_of_an_argument_is_found(self):
        wrong = ["store.cohort(number, ids)", "load_dataset(path, shards=2)", "read_form=[]"]
        right = ["store.cohort(round_number, client_ids)", "load_dataset(path, shard=(0, 2))", "read_from=[]"]
        self.assertEqual(wrong_arguments(" and ".join(f"`{code}`" for code in wrong + right)), wrong)


if __name__ == "__main__":
    absltest.main()
