"""Checks the ids, names of runs and numbers that callers pass, and names a client in errors."""

import collections
import contextlib
import math
import numbers
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from dataset_serialization._errors import CorruptDataError, SerializationError

_NAMES_SHOWN = 5


def client_id(name: str, what: str = "A client's id") -> str:
    """Returns the name as a plain `str`, so that a subclass is treated as the text that it equals."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a str, not {type(name).__name__}: {name!r:.100}.")
    return str.__str__(name)  # For a member of an enum, `str(name)` and an f-string give "Site.PARIS".


def encode(name: str, what: str = "A client's id") -> bytes:
    """Returns a name as the bytes that a store holds. They sort as the strings do."""
    # Bytes, since SQLite's text holds neither a NUL nor a lone surrogate safely.
    return client_id(name, what).encode("utf-8", "surrogatepass")


def decode(stored: bytes) -> str:
    """Returns the name that `encode` stored, or raises `CorruptDataError`."""
    try:
        return stored.decode("utf-8", "surrogatepass")
    except (AttributeError, UnicodeDecodeError):
        raise CorruptDataError(f"The store is damaged: {stored!r:.100} is not a name.") from None


def check_is_collection(values: Iterable[Any], what: str, of: str = "ids") -> None:
    """Raises `TypeError` unless `values` is iterable. One string does not count."""
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a collection of {of}, not {values!r:.100}.")


def sorted_ids(client_ids: Iterable[str], what: str) -> list[str]:
    """Returns the ids in sorted order, each once."""
    check_is_collection(client_ids, what)
    return sorted(set(map(client_id, client_ids)))


def distinct_ids(client_ids: Iterable[str], what: str) -> list[str]:
    """Returns the ids in their order, and refuses a repeat."""
    check_is_collection(client_ids, what)
    counts = collections.Counter(map(client_id, client_ids))
    for name, count in counts.items():
        if count > 1:
            raise ValueError(f"{what} holds {name!r} more than once.")
    return list(counts)


def integer(value: int, what: str) -> int:
    """Returns any kind of integer as an `int`. A bool is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an int, not {value!r:.100}.")
    return int(value)


def amount(value: float, what: str) -> float:
    """Returns a finite number of zero or more as Python's own `int` or `float`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r:.100}.")
    if not 0 <= value < math.inf:
        raise ValueError(f"{what} must be zero or more, and finite, not {value}.")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def share(value: float, what: str) -> float:
    """Returns a number from 0 to 1 as a `float`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r:.100}.")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{what} must be from 0 to 1, not {value}.")
    return float(value)


def round_key(run: str, round_number: int) -> tuple[str, int]:
    """Checks and returns the run and the number that identify a pinned round."""
    number = integer(round_number, "round_number")
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"round_number must fit in 64 bits, but is {number}.")
    return client_id(run, "run"), number


def describe_round(run: str, round_number: int) -> str:
    """Returns the words for a round in a message."""
    return f"round {round_number} of the run {run!r}"


def not_pinned(run: str, round_number: int) -> KeyError:
    """Returns the error for a round that the store has not pinned."""
    return KeyError(f"The store has not pinned {describe_round(run, round_number)}.")


def some_of(client_ids: list[str]) -> str:
    """Returns the first few ids for a message, with the number of the others."""
    shown = ", ".join(map(repr, client_ids[:_NAMES_SHOWN]))
    return shown + (f" and {len(client_ids) - _NAMES_SHOWN:,} more" if len(client_ids) > _NAMES_SHOWN else "")


def about(client: str, error: Exception, problem: str = "") -> Exception | None:
    """Returns a copy of the error that names the client, or None if its class cannot be copied safely."""
    subject = f"Client {client!r}{problem and ' '}{problem}"
    if isinstance(error, SerializationError) or type(error) in (TypeError, ValueError):
        return type(error)(f"{subject}: {error}")
    tf = sys.modules.get("tensorflow")  # `arrays` uses this module, and never imports TensorFlow.
    if tf is not None and isinstance(error, tf.errors.OpError):
        op_error: Any = error
        return type(op_error)(op_error.node_def, op_error.op, f"{subject}: {op_error.message}")
    return None


@contextlib.contextmanager
def naming(client: str, problem: str = "") -> Iterator[None]:
    """Says which client an error is about: in its message where its class allows that, and otherwise in a note."""
    try:
        yield
    except Exception as error:
        if named := about(client, error, problem):
            raise named from error
        vars(error).setdefault("__notes__", []).append(f"While working on the client {client!r}.")
        raise
