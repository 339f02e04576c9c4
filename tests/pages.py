"""The examples in the README and the docs. This imports no TensorFlow.

`python -m tests.pages PAGE MARK` runs the page's first example, and then those below the comment `<!-- MARK -->`.
"""

import pathlib
import re
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_BLOCK = re.compile(r"^(?:<!-- (.*?) -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def write_script(page, folder, marked=""):
    """Joins a page's Python blocks in one file. A block below an HTML comment is taken only when it is asked for."""
    blocks = [code for mark, code in _BLOCK.findall((ROOT / page).read_text()) if mark == marked]
    assert blocks, f"{page} has no such example"
    script = pathlib.Path(folder, "example.py")
    script.write_text("\n".join(blocks))
    return script


if __name__ == "__main__":
    page, mark = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        (first := pathlib.Path(folder, "first.py")).write_text(_BLOCK.search((ROOT / page).read_text())[2])
        for script in (first, write_script(page, folder, mark)):
            subprocess.run([sys.executable, script], cwd=folder, check=True)
    print(f"The examples of {page} for `{mark}` pass.")
