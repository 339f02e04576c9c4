"""The examples in the README and the docs. This imports no TensorFlow."""

import pathlib
import re

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^(?:<!-- (.*?) -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def write_script(page, folder, marked=""):
    """Joins a page's Python blocks in one file. A block below an HTML comment is taken only when it is asked for."""
    blocks = [code for mark, code in _BLOCK.findall((ROOT / page).read_text()) if mark == marked]
    assert blocks, f"{page} has no such example"
    script = pathlib.Path(folder, "example.py")
    script.write_text("\n".join(blocks))
    return script
