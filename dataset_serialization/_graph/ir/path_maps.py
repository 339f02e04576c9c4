"""The reader's `path_map`: its rules, and the function that applies them to a file name as the pipeline runs."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization._graph.ir.pipeline import copy_function
from dataset_serialization._io import file_io
from dataset_serialization._tensorflow import protos, tensors

MAPPED_PATH = "mapped_path"
Rules = tuple[tuple[str, str], ...]  # Old and new folders with no slash at the end, the longest old one first.

_RULES_ATTR = "_path_map"
_FOLDER = r"(?:[^/.][^/]*|\.[^/.][^/]*|\.\.[^/]+)/"
# A folder and the `..` that leaves it again, with up to eight such pairs inside each other.
_DETOUR = functools.reduce(lambda inner, _: rf"(?:{_FOLDER}{inner}*\.\./)", range(7), rf"(?:{_FOLDER}\.\./)")


def rules(path_map: Mapping[Any, Any] | None) -> Rules:
    """Checks the reader's argument."""
    if path_map is None:
        return ()
    if not isinstance(path_map, Mapping):
        raise TypeError(f"path_map must be a dict from old folders to new ones, not {type(path_map).__name__}.")
    found: dict[str, str] = {}
    for pair in path_map.items():
        if not all(isinstance(folder, (str, os.PathLike)) for folder in pair):
            raise TypeError(f"path_map must hold strings or paths, not {pair!r}.")
        old, new = map(os.fsdecode, pair)
        if not (os.path.isabs(old) or file_io.has_scheme(old)):
            raise ValueError(
                f"path_map has the relative folder {old!r}, but the writer made every path absolute. "
                "inspect_dataset lists the files."
            )
        old, new = _tidy(old), _tidy(new)
        if found.setdefault(old, new) != new:
            raise ValueError(f"path_map sends {old!r} to both {found[old]!r} and {new!r}.")
    return tuple(sorted(found.items(), key=lambda rule: -len(rule[0])))


def _tidy(folder: str) -> str:
    return (folder if file_io.has_scheme(folder) else os.path.abspath(folder)).rstrip("/")


def _mapped(path: tf.Tensor, rules: Rules) -> tf.Tensor:
    """Returns the path under its new folder.

    A path that no rule matches keeps its spelling.
    """
    folder = tf.strings.join([path, "/"])
    tidied = tf.strings.regex_replace(tf.strings.regex_replace(folder, r"/(?:\.?/)+", "/"), f"/{_DETOUR}+", "/")
    folder = tf.where(tf.strings.substr(path, 0, 1) == "/", tidied, folder)
    last = tf.strings.length(folder) - 1
    result = path
    for old, new in ((os.fsencode(old), os.fsencode(new)) for old, new in reversed(rules)):
        matches = tf.logical_and(tf.strings.substr(folder, 0, len(old) + 1) == old + b"/", path != "")
        start = tf.minimum(len(old), last)
        result = tf.where(matches, tf.strings.join([new, tf.strings.substr(folder, start, last - start)]), result)
    return result


def apply(rules: Rules, paths: Sequence[bytes]) -> list[bytes]:
    """Returns the paths as the pipeline would map them."""
    return tensors.strings(_mapped(tf.constant(paths, tf.string), rules)) if rules and paths else list(paths)


def function(rules: Rules) -> protos.FunctionDef:
    """Returns the function that maps a path as the pipeline runs."""
    return copy_function(_traced(rules))


@functools.lru_cache(maxsize=32)
def _traced(rules: Rules) -> protos.FunctionDef:
    mapped = tf.function(lambda path: _mapped(path, rules), autograph=False)
    traced = copy_function(mapped.get_concrete_function(tf.TensorSpec(None, tf.string)).function_def)
    traced.attr[_RULES_ATTR].s = json.dumps(rules).encode()
    return traced


def rules_of(function: protos.FunctionDef) -> Rules:
    """Returns the rules that such a function applies."""
    return tuple((str(old), str(new)) for old, new in json.loads(function.attr[_RULES_ATTR].s))
