"""The functions that the package puts between a file name and the op that opens it."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization._graph.ir.pipeline import Library, Node, copy_function, make
from dataset_serialization._io import file_io
from dataset_serialization._tensorflow import protos

ABSOLUTE_PATH = "absolute_path"
EMBEDDED_PATH = "embedded_path"
FOLDER_VARIABLE = "embedded_folder"  # Plain TensorFlow finds the SavedModel's assets through it.
SQLITE_URI = r"(?s)^file:(//[^/]*)?([^?#]*).*"  # Its second group is the path, with percent escapes.
_PARAMETER = b"the parameter"
_BUCKETS = 2**63 - 1
# Any scheme but "file". RE2 cannot look ahead, so this lists the other lengths and then each letter that can differ.
_NOT_FILE = r"[^/]{1,3}|[^/]{5,}|[^/f][^/]{3}|[^/][^/i][^/]{2}|[^/]{2}[^/l][^/]|[^/]{3}[^/e]"


def named_like(function: protos.FunctionDef, other: protos.FunctionDef) -> protos.FunctionDef:
    """Gives a function the names by which the callers of `other` know it and its one output."""
    [output], [other_output] = function.signature.output_arg, other.signature.output_arg
    function.ret[other_output.name] = function.ret.pop(output.name)
    function.signature.name, output.name = other.signature.name, other_output.name
    return function


def copy_names(paths: Sequence[str]) -> list[str]:
    """Returns the name of each path's embedded copy. The graph computes the same, and so needs no table."""
    return [name.decode() for name in _hashed(tf.constant(list(map(os.fsencode, paths)), tf.string)).numpy()]


def _hashed(path: tf.Tensor) -> tf.Tensor:
    return tf.strings.as_string(tf.strings.to_hash_bucket_fast(path, _BUCKETS))


def in_folder(folder: str) -> protos.FunctionDef:
    """Returns a function from a path to its embedded copy in `folder`."""
    return _with_parameter(_in_folder, os.path.join(folder, ""))


def in_assets(subfolder: str) -> protos.FunctionDef:
    """Returns a function from a path to its embedded copy among the SavedModel's assets."""
    return _with_parameter(_in_assets, f"/{subfolder}/")


def made_absolute(folder: str) -> protos.FunctionDef:
    """Returns a function that puts `folder` before a relative path."""
    return _with_parameter(_made_absolute, os.path.join(folder, ""))


def database_made_absolute(folder: str) -> protos.FunctionDef:
    """Returns a function like that of `made_absolute` for a SQLite file, whose name can be a `file:` URI."""
    return _with_parameter(_database_made_absolute, os.path.join(folder, ""))


def absolute(path: tf.Tensor, folder: str, is_database: bool) -> tf.Tensor:
    """Does what the functions of `made_absolute` and `database_made_absolute` do, inside another function."""
    make_absolute = _database_made_absolute if is_database else _made_absolute
    return make_absolute(path, os.fsencode(os.path.join(folder, "")))


def switched_off(function: protos.FunctionDef) -> protos.FunctionDef:
    """Makes a function return its argument. It keeps its nodes, since a seed's values depend on their number."""
    [argument], [output] = function.signature.input_arg, function.signature.output_arg
    [last] = [node for node in function.node_def if function.ret[output.name].startswith(f"{node.name}:")]
    last.input[0] = argument.name
    return function


def without_urls() -> protos.FunctionDef:
    """Returns a function that turns a URL into a path that cannot exist, and that says why."""
    return copy_function(_traced(_without_urls))


def read_only_database() -> protos.FunctionDef:
    """Returns a function from a path to a SQLite URI that neither changes nor creates the file."""
    return copy_function(_traced(_read_only_database))


def _in_folder(path: tf.Tensor) -> tf.Tensor:
    return tf.strings.join([_PARAMETER, _hashed(path)])


def _in_assets(path: tf.Tensor) -> tf.Tensor:
    variable = tf.raw_ops.VarHandleOp(dtype=tf.string, shape=[], shared_name=FOLDER_VARIABLE)
    return tf.strings.join([tf.raw_ops.ReadVariableOp(resource=variable, dtype=tf.string), _in_folder(path)])


def _made_absolute(path: tf.Tensor, folder: bytes = _PARAMETER) -> tf.Tensor:
    unchanged = tf.equal(tf.strings.regex_replace(path, rf"^/|^[a-zA-Z]:[/\\]|{file_io.URL_PATTERN}", ""), path)
    is_relative = tf.logical_and(unchanged, tf.not_equal(path, ""))
    return tf.where(is_relative, tf.strings.join([folder, path]), path)


def _database_made_absolute(name: tf.Tensor, folder: bytes = _PARAMETER) -> tf.Tensor:
    parts = tf.raw_ops.StringSplitV2(input=[tf.strings.regex_replace(name, SQLITE_URI, r"\2")], sep="%").values
    first, escaped = tf.split(parts, [1, -1])
    matches = tf.strings.upper(tf.strings.substr(escaped, 0, 2))[:, None] == [f"{code:02X}" for code in range(256)]
    characters = tf.gather([bytes([code]) for code in range(256)], tf.argmax(tf.cast(matches, tf.int32), axis=1))
    pieces = tf.where(
        tf.reduce_any(matches, axis=1), characters + tf.strings.regex_replace(escaped, "^..", ""), "%" + escaped
    )
    path = tf.where(
        tf.strings.substr(name, 0, 5) == "file:", tf.strings.reduce_join(tf.concat([first, pieces], 0)), name
    )
    return tf.where(path == ":memory:", path, _made_absolute(path, folder))


def _without_urls(path: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_replace(path, rf"^({_NOT_FILE}):/(/)", r'/dev/null/pass allow=("network",) to open \1:\2')


def _read_only_database(path: tf.Tensor) -> tf.Tensor:
    exists = tf.size(tf.io.matching_files(tf.strings.regex_replace(path, r"[*?[\\]", r"\\\0"))) > 0
    for character in "%?#/":
        path = tf.strings.regex_replace(path, f"[{character}]", f"%{ord(character):02X}")
    # TensorFlow 2.14 crashes where a database fails to open. A query of an empty one only fails.
    return tf.where(exists, tf.strings.join(["file:", path, "?mode=ro"]), ":memory:")


@functools.cache
def _traced(python: Callable[[tf.Tensor], tf.Tensor]) -> protos.FunctionDef:
    return tf.function(python, autograph=False).get_concrete_function(tf.TensorSpec(None, tf.string)).function_def


def _with_parameter(python: Callable[[tf.Tensor], tf.Tensor], text: str) -> protos.FunctionDef:
    function = copy_function(_traced(python))
    parameter_of(function).string_val[0] = os.fsencode(text)
    return function


def parameter_of(function: protos.FunctionDef) -> Any:
    """Returns the tensor that holds a function's folder. It is found by its use, as the writer renames every node."""
    join = next(definition for definition in function.node_def if definition.op == "StringJoin")
    name = join.input[0].partition(":")[0]
    return next(definition for definition in function.node_def if definition.name == name).attr["value"].tensor


def insert(library: Library, function: str, node: Node, position: int, owner: str | None) -> None:
    """Passes one input of `node` through `function`. `owner` is the function that the node is in, if any."""
    if owner is None:
        node.inputs[position] = make(function, [node.inputs[position]])
        return
    definition, output = node.definition, library[function].signature.output_arg[0].name
    name = f"{definition.name}/{function}_{position}"
    library[owner].node_def.add(name=name, op=function, input=[definition.input[position]])
    definition.input[position] = f"{name}:{output}:0"
