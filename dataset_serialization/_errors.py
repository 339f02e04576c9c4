"""Defines the package's exceptions and warnings, and makes untrusted text safe to show in them.

An exception also derives from the builtin that fits it.
"""

import sys
import warnings
from types import FrameType

_PACKAGE = "dataset_serialization"


class SerializationError(Exception):
    """The base of the package's errors.

    It is raised itself for a pipeline that cannot be serialized, and for a format that is too new to read.
    """

    __module__ = _PACKAGE


class SizeLimitError(SerializationError, ValueError):
    """Something is larger than a documented limit, or than one that the caller set."""

    __module__ = _PACKAGE


class CorruptDataError(SerializationError, ValueError):
    """The bytes are damaged, or are not in a format that the package reads."""

    __module__ = _PACKAGE


class OversizedInputError(SizeLimitError, CorruptDataError):
    """Stored data exceeds a limit that the writer never exceeds, so it is also damaged or was written by other code."""


class NotAllowedError(SerializationError, PermissionError):
    """The pipeline would do something that `allow` and `read_from` do not grant."""

    __module__ = _PACKAGE


class LibraryNotImportedError(SerializationError, ImportError):
    """The pipeline has ops of a library that this process has not imported."""


class RecordedStageWarning(UserWarning):
    """A stage could not be serialized, so the writer ran it and stored its output."""

    __module__ = _PACKAGE


class parsing:
    """A context manager that reports a parser's exceptions as `CorruptDataError`. `what` names the input.

    The package's own errors, `MemoryError`, `OSError` and warnings pass through unchanged.
    """

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, (SerializationError, MemoryError, OSError, Warning)):
            raise CorruptDataError(f"Cannot read {self._what}: {type(error).__name__}: {str(error)[:500]}") from error


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a warning that points at the line that called into the package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == _PACKAGE:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def printable(text: str) -> str:
    """Escapes every character that a terminal could take as a command, line ends included."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
