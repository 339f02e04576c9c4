"""The function that keeps a file name inside the reader's `read_from` as the pipeline runs.

    ReadFile(path)   ->   ReadFile(confined_path(path))

It resolves `.`, `..` and `file://` as text, and hands on that result, so the path that was judged is the one that is
opened. A path outside every grant becomes one that cannot exist, and that says why.
"""

import dataclasses
import enum
import functools
import glob
import hashlib
import json
import os
import re
import secrets
from collections.abc import Sequence

import tensorflow as tf

from dataset_serialization._graph.ir import path_functions
from dataset_serialization._graph.ir.pipeline import copy_function
from dataset_serialization._io import file_io
from dataset_serialization._tensorflow import protos, tensors

CONFINED_PATH = "confined_path"
WILDCARD = re.compile(r"[*?[\\]")

_GRANT_ATTR = "_read_from"
_SECRET = secrets.token_bytes(16)
_REFUSED = b"/dev/null/read_from does not grant the path "
_UNRESOLVED = "that holds a NUL byte, or a '..' that cannot be resolved"

# These are for RE2, where \C is any byte: a file's name need not be UTF-8.
_EXTRA_SLASHES = r"^file://[^/]*/(?:\.?/)*|/(?:\.?/)+"
_NAME = r"(?:\.?[^/.\x00]|\.\.[^/\x00])[^/\x00]*"  # Any part of a path but `.` and `..`.
_FOLDER = f"{_NAME}/"
_UP = r"\.\.(?:/|$)"
# A folder and the `..` that leaves it again, with up to 16 such pairs inside each other.
_DETOUR = functools.reduce(lambda inner, _: rf"(?:{_FOLDER}{inner}*{_UP})", range(15), rf"(?:{_FOLDER}{_UP})")
_DETOURS = rf"^/(?:{_DETOUR}|{_UP})+|/{_DETOUR}+"
_STILL_UNRESOLVED = rf"^\C*(?:/{_UP}|\x00)\C*"
_RESOLVED_ON_DISK = r"(?:file://|\C*[*?[\\])\C*/\.\.(?:/\C*)?"  # A `..` in a file:// URL, or after a wildcard.


class Kind(enum.Enum):
    """What an op does with a name, which decides what the name can reach."""

    FILE = "file"
    RESOLVED_FILE = "resolved file"  # Passes only a path with nothing to resolve, and takes a third of the ops.
    FOLDER = "folder"
    DATABASE = "database"  # A file, or ":memory:".
    PATTERN = "pattern"  # Wildcards count, so a granted folder whose own name has one must be escaped.
    PREFIX = "prefix"  # A pattern that the op also adds a suffix to: `/data` would open `/data.index`.


@dataclasses.dataclass(frozen=True)
class Grant:
    """The paths that one kind of op may open.

    Attributes:
        paths: as `Policy.read_from` holds them.
        working_folder: what a relative name starts from, or "" where the names are absolute already. A relative
            pattern is refused, since making it absolute would change the names that it finds.
    """

    paths: tuple[str, ...]
    kind: Kind
    working_folder: str = ""

    def judge(self, names: Sequence[bytes]) -> list[bytes]:
        """Returns what the function gives for each name."""
        return [path for judged, _ in self._verdicts(names) for path in tensors.strings(judged)]

    def refused(self, names: Sequence[bytes]) -> list[bytes]:
        """Returns the names that the function would stop."""
        verdicts = [verdict for _, granted in self._verdicts(names) for verdict in granted.numpy().ravel().tolist()]
        return [name for name, is_granted in zip(names, verdicts, strict=True) if not is_granted]

    def _verdicts(self, names: Sequence[bytes]) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Runs the function's own ops, so that the verdict at the load is the one that the pipeline will get."""
        groups = names if self.kind is Kind.DATABASE or not names else [names]  # A database's name is a scalar.
        return [_judged(tf.constant(group, tf.string), self) for group in groups]

    def function(self) -> protos.FunctionDef:
        """Returns the function, under a name that no blob can give to a function of its own."""
        return copy_function(_traced(self))


def grant_of(function: protos.FunctionDef) -> Grant:
    """Returns the grant that a function from `Grant.function` checks."""
    paths, kind, working_folder = json.loads(function.attr[_GRANT_ATTR].s)
    return Grant(tuple(map(str, paths)), Kind(kind), str(working_folder))


def is_own(function: protos.FunctionDef, paths: tuple[str, ...]) -> bool:
    """Whether this process made the function, for those paths. A blob's own functions get other names as it loads."""
    return function.signature.name == _name_for(grant := grant_of(function)) and grant.paths == paths


def _name_for(grant: Grant) -> str:
    """Returns a name for the grant's function that no blob can guess. It ends in digits, which the writer drops."""
    digest = hashlib.blake2b(ascii(grant).encode(), key=_SECRET, digest_size=8).digest()
    return f"{CONFINED_PATH}_{int.from_bytes(digest, 'big')}"


def escaped(folder: str) -> str:
    """Returns the pattern that matches only `folder`."""
    return WILDCARD.sub(r"\\\g<0>", folder)


@functools.lru_cache(maxsize=64)
def _traced(grant: Grant) -> protos.FunctionDef:
    confined = tf.function(lambda path: _confined(path, grant), autograph=False)
    function = copy_function(confined.get_concrete_function(tf.TensorSpec(None, tf.string)).function_def)
    function.attr[_GRANT_ATTR].s = json.dumps([grant.paths, grant.kind.value, grant.working_folder]).encode()
    function.signature.name = _name_for(grant)
    return function


def _confined(path: tf.Tensor, grant: Grant) -> tf.Tensor:
    judged, is_granted = _judged(path, grant)
    if grant.kind in (Kind.FILE, Kind.RESOLVED_FILE):
        return judged
    # A listing of a folder that cannot exist would just be empty, so this raises an error with the refusal in it.
    # It is no `Assert`, which has state and would stand in the way of a checkpoint.
    start = tf.strings.to_number(tf.where(is_granted, "0", judged), tf.int32)
    return tf.strings.substr(judged, start, tf.strings.length(judged))


def _judged(path: tf.Tensor, grant: Grant) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the path to open, and whether that is the granted file and not a refusal."""
    if grant.kind is Kind.RESOLVED_FILE:
        is_granted = _is_inside(path, grant)
        return tf.where(is_granted, path, _REFUSED + b"that the graph gave in place of its own"), is_granted
    if grant.working_folder and grant.kind is not Kind.PATTERN:
        path = path_functions.absolute(path, grant.working_folder, is_database=grant.kind is Kind.DATABASE)
    resolved = tf.strings.regex_replace(tf.strings.regex_replace(path, _EXTRA_SLASHES, "/"), _DETOURS, "/")
    if any(map(file_io.has_scheme, grant.paths)):  # A bucket takes its names literally.
        is_local = tf.strings.regex_full_match(path, r"(?:/|file://)\C*")
        resolved = tf.where(is_local, resolved, path)
    # TensorFlow resolves any `..` that is left, which would lead out of the refusal's folder too.
    resolved = tf.strings.regex_replace(resolved, _STILL_UNRESOLVED, _UNRESOLVED)
    is_granted = _is_inside(resolved, grant)
    if grant.kind is Kind.PATTERN:
        # The names that a listing finds are elements, and are spelt like its pattern. So it keeps its spelling, where
        # TensorFlow resolves that as this function has.
        is_granted &= ~tf.strings.regex_full_match(path, _RESOLVED_ON_DISK)
        return tf.where(is_granted, path, _REFUSED + resolved), is_granted
    return tf.where(is_granted, resolved, _REFUSED + resolved), is_granted


def _is_inside(path: tf.Tensor, grant: Grant) -> tf.Tensor:
    """Returns whether a resolved path lies in one of the granted folders."""
    folders = [folder.rstrip("/") for folder in grant.paths]
    if grant.kind in (Kind.PATTERN, Kind.PREFIX):
        spellings = ((escaped(folder), glob.escape(folder.replace("\\", "\\\\"))) for folder in folders)
        folders = sorted({spelling for pair in spellings for spelling in pair})
    if grant.kind is Kind.RESOLVED_FILE:
        folders = [folder for folder in folders if _is_utf8(folder) and "/.." not in folder]
    rest = {Kind.PREFIX: r"/\C*", Kind.RESOLVED_FILE: f"(?:/{_NAME})*"}.get(grant.kind, r"(?:/\C*)?")
    text = [folder for folder in folders if _is_utf8(folder)]
    choices = [f"(?:{'|'.join(map(re.escape, text))}){rest}"] if text else []
    choices += [":memory:"] if grant.kind is Kind.DATABASE else []
    is_inside = tf.strings.regex_full_match(path, "|".join(choices) or r"\b\B")  # The second matches nothing.
    for start in (os.fsencode(f"{folder}/") for folder in folders if not _is_utf8(folder)):  # RE2 cannot spell these.
        whole = path if grant.kind is Kind.PREFIX else path + "/"
        is_inside |= tf.strings.substr(whole, 0, len(start)) == start
    return is_inside


def _is_utf8(path: str) -> bool:
    return os.fsencode(path).decode(errors="replace") == path
