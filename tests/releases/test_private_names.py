"""TensorFlow's private names are used in `_tensorflow` alone, and a name that moves is reported by name."""

import ast
import importlib
import pathlib
import types

from absl.testing import absltest, parameterized

import dataset_serialization

PACKAGE = pathlib.Path(dataset_serialization.__file__).parent
HOME = PACKAGE / "_tensorflow"


def nodes_of(path):
    return ast.walk(ast.parse(path.read_text()))


def names_defined_in(paths):
    nodes = [node for path in paths for node in nodes_of(path)]
    assigned = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    functions = {node.name for node in nodes if isinstance(node, (ast.ClassDef, ast.FunctionDef))}
    return functions | {node.attr for node in assigned if ast.unparse(node.value) == "self"}


def is_private_use(node, own_names):
    if isinstance(node, ast.ImportFrom):
        return node.module.startswith("tensorflow")
    if isinstance(node, ast.Import):
        return any(alias.name.startswith("tensorflow.") for alias in node.names)
    if not isinstance(node, ast.Attribute):
        return False
    is_private = node.attr == "__internal__" or (node.attr.startswith("_") and not node.attr.endswith("__"))
    return is_private and node.attr not in own_names


class PrivateNamesTest(parameterized.TestCase):
    def test_are_used_in_one_place(self):
        paths = [path for path in PACKAGE.rglob("*.py") if path.parent != HOME]
        self.assertNotEmpty(paths)
        own = names_defined_in(paths) | {
            "_asdict",
            "_field_defaults",
            "_fields",
            "_getframe",
            "_registry",
            "_replace",
        }  # Those are Python's.
        uses = [
            f"{path.name}: {ast.unparse(node)}"
            for path in paths
            for node in nodes_of(path)
            if is_private_use(node, own)
        ]
        self.assertEmpty(uses)

    @parameterized.parameters(*(path.stem for path in HOME.glob("[a-z]*.py")))
    def test_are_where_they_were(self, stem):
        """The attributes of the stage classes are checked in graph/test_stages.py."""
        names = vars(importlib.import_module(f"dataset_serialization._tensorflow.{stem}"))
        for node in nodes_of(HOME / f"{stem}.py"):
            owner = names.get(getattr(getattr(node, "value", None), "id", None))
            if isinstance(node, ast.Attribute) and isinstance(owner, types.ModuleType):
                self.assertTrue(hasattr(owner, node.attr), f"{owner.__name__} no longer has {node.attr}")


if __name__ == "__main__":
    absltest.main()
