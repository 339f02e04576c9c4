"""The package's exceptions. Each is also the builtin that a caller would expect."""

import sys
import warnings
from types import FrameType

_PACKAGE = "dataset_serialization"


class SerializationError(Exception):
    """The base of the package's errors; also a pipeline that cannot travel, or a format that is too new."""

    __module__ = _PACKAGE


class SizeLimitError(SerializationError, ValueError):
    """A stated limit was passed."""

    __module__ = _PACKAGE


class CorruptDataError(SerializationError, ValueError):
    """The bytes are damaged, or are not in a format that the package reads."""

    __module__ = _PACKAGE


class OversizedInputError(SizeLimitError, CorruptDataError):
    """Stored data passes a limit that the writer keeps to, so it is damaged or foreign as well."""


class NotAllowedError(SerializationError, PermissionError):
    """The pipeline would do something that `allow` and `read_from` do not grant."""

    __module__ = _PACKAGE


class LibraryNotImportedError(SerializationError, ImportError):
    """The pipeline has ops of a library that this process has not imported."""


class RecordedStageWarning(UserWarning):
    """A stage could not travel, so the writer ran it and stored its output."""

    __module__ = _PACKAGE


class parsing:
    """Reports whatever malformed input makes a parser raise as `CorruptDataError`. A context manager."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, (SerializationError, MemoryError, OSError, Warning)):
            raise CorruptDataError(f"Cannot read {self._what}: {type(error).__name__}: {str(error)[:500]}") from error


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the line that called into the package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == _PACKAGE:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
