"""Holds the writer's and the reader's options, which are checked once, where they come in."""

import dataclasses
import inspect
import numbers
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, TypedDict, TypeVar

from dataset_serialization._errors import SizeLimitError

DEFAULT_MAX_BYTES = 8 * 2**30
DEFAULT_MAX_ELEMENTS = 2_000_000

READ_FILES = "read_files"
WRITE_FILES = "write_files"
NETWORK = "network"
EFFECTS = (READ_FILES, WRITE_FILES, NETWORK)
DEFAULT_ALLOW: tuple[str, ...] = ()
MAX_GRANTS = 10_000

ReadFrom = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class WriterOptions:
    """The keyword arguments of `serialize_dataset`. A new one goes here, with its type in `LaterKeywords`."""

    max_serialized_size_bytes: int | None = DEFAULT_MAX_BYTES
    record: str = "python"
    max_recorded_elements: int | None = DEFAULT_MAX_ELEMENTS
    embed_files: bool = False
    compression: str | None = None
    attributes: bool = True

    carry_code = False  # Not a field: only `PicklingOptions` can set it.

    def __post_init__(self) -> None:
        check_limit("max_serialized_size_bytes", self.max_serialized_size_bytes)
        check_limit("max_recorded_elements", self.max_recorded_elements)
        _check_choice("record", self.record, ("python", "frozen", "all", "never"))
        _check_choice("compression", self.compression, (None, "deflate"))
        check_flag("embed_files", self.embed_files)
        check_flag("attributes", self.attributes)

    def check_size(self, size: int, exact: bool = False) -> None:
        """Raises `SizeLimitError` if a blob of `size` bytes is too large. Unless `exact`, it may be larger still."""
        limit = self.max_serialized_size_bytes
        if limit is not None and size > limit:
            raise SizeLimitError(
                f"The serialized dataset takes {'' if exact else 'at least '}{size} bytes, and the limit is "
                f"max_serialized_size_bytes={limit}. Raise the limit, or pass None."
            )


@dataclasses.dataclass(frozen=True)
class PicklingOptions(WriterOptions):
    """The keyword arguments of `enable_pickling`."""

    carry_code: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("carry_code", self.carry_code)


class LaterKeywords(TypedDict, total=False):
    """The writer's keywords besides the size limit, which `serialize_dataset` also takes by position."""

    record: str
    max_recorded_elements: int | None
    embed_files: bool
    compression: str | None
    attributes: bool


class WriterKeywords(LaterKeywords, total=False):
    """`WriterOptions` as editors and type checkers show them, for `**options: Unpack[WriterKeywords]`."""

    max_serialized_size_bytes: int | None


def shows_writer_options(before: str | None = None, **defaults: Any) -> Callable[[_Function], _Function]:
    """Spells out a function's `**options` for `help` and `inspect.signature`.

    They are shown last, or `before` that parameter. `defaults` are those that differ for this function.
    """

    def spell_out(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        position = list(signature.parameters).index(before) if before else len(named)
        named[position:position] = [
            inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=defaults.get(field.name, field.default),
                annotation=field.type,
            )
            for field in dataclasses.fields(WriterOptions)
            if field.name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
        return function

    return spell_out


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")


def check_limit(name: str, limit: int | None) -> None:
    """Raises an error that names the argument unless it is None or an integer that is not negative."""
    if limit is None:
        return
    if isinstance(limit, bool) or not isinstance(limit, numbers.Integral):
        raise TypeError(f"{name} must be an int or None, not {limit!r}.")
    if limit < 0:
        raise ValueError(f"{name} cannot be negative, but is {limit}. Pass None to lift the limit.")


def _check_choice(name: str, value: str | None, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


@dataclasses.dataclass(frozen=True)
class Policy:
    """What a pipeline may do besides computing. `permissions` builds one from a reader's arguments.

    Attributes:
        allow: the effects, and the names of unknown ops, that are permitted without limit.
        read_from: the folders and files that may be read without "read_files", as sorted absolute paths or URLs.
    """

    allow: frozenset[str] = frozenset()
    read_from: tuple[str, ...] = ()

    def reading_any_file(self) -> "Policy":
        """Returns the policy for a part of a pipeline whose files are judged later, together with the other parts."""
        return Policy(self.allow | {READ_FILES})


def permissions(allow: Iterable[str] = DEFAULT_ALLOW, read_from: ReadFrom = ()) -> Policy:
    """Checks a reader's `allow` and `read_from`. A relative path is resolved now, against the working folder."""
    return Policy(_checked_allow(allow), _checked_read_from(read_from))


def _checked_allow(allow: Iterable[str]) -> frozenset[str]:
    """Returns `allow` as a set, after refusing a single string and a misspelt effect."""
    if isinstance(allow, (str, bytes)) or not isinstance(allow, Iterable):
        raise TypeError(f"allow must be a collection of names, such as {(READ_FILES,)}, not {allow!r}.")
    names = frozenset(allow)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"allow must hold strings, not {name!r}.")
        # The name of an op never starts with a small letter, so this is a misspelt effect.
        if name not in EFFECTS and (not name or name[0].islower()):
            raise ValueError(f"allow holds {name!r}, which is neither one of {EFFECTS} nor the name of an op.")
    return names


def _checked_read_from(read_from: ReadFrom) -> tuple[str, ...]:
    """Returns one path or several as sorted, resolved grants."""
    is_one_path = isinstance(read_from, (str, bytes)) or not isinstance(read_from, Iterable)
    grants = set()
    for path in [read_from] if is_one_path else read_from:  # type: ignore[union-attr]
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"read_from must be a path or a collection of paths, but holds {path!r}.")
        text = os.fsdecode(path)
        if not text or "\0" in text:
            raise ValueError(f"read_from holds {text!r}, which is not a path. The working folder is '.'.")
        grants.add(resolved_path(text))
    if len(grants) > MAX_GRANTS:
        raise SizeLimitError(f"read_from holds more than {MAX_GRANTS:,} paths. Grant the folders that they are in.")
    return tuple(sorted(grants))


def resolved_path(path: str) -> str:
    """Returns a path as the policy judges it: absolute, with no `.`, `..`, `file://` or slash at the end.

    Links are not followed. A URL loses only the slash at its end, since a bucket takes its names literally.
    """
    path = re.sub(r"^file://[^/]*(?=/)", "", path)
    scheme, separator, rest = path.partition("://")
    if separator and "/" not in scheme:
        return scheme + separator + rest.rstrip("/")
    return "/" + os.path.abspath(path).lstrip("/")  # POSIX keeps two slashes at the start, and TensorFlow does not.
