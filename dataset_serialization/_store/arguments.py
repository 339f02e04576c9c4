"""Ids, names of runs and numbers: checked where they come in, and put in the form that the tables hold."""

import collections
import contextlib
import numbers
from collections.abc import Iterable, Iterator

from dataset_serialization._errors import SerializationError, parsing


def encode(name: str, what: str = "A client's id") -> bytes:
    """As bytes, since SQLite's text holds neither a NUL nor a lone surrogate safely. They sort as the strings do."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a str, not {type(name).__name__}: {name!r:.100}.")
    return name.encode("utf-8", "surrogatepass")


def decode(stored: bytes) -> str:
    with parsing("a name in the store"):
        return stored.decode("utf-8", "surrogatepass")


def check_is_collection(client_ids: Iterable[str], what: str) -> None:
    if isinstance(client_ids, (str, bytes)) or not isinstance(client_ids, Iterable):
        raise TypeError(f"{what} must be a collection of ids, not {client_ids!r:.100}.")


def encode_distinct(client_ids: Iterable[str], what: str) -> list[bytes]:
    check_is_collection(client_ids, what)
    keys = collections.Counter(map(encode, client_ids))
    for key, count in keys.items():
        if count > 1:
            raise ValueError(f"{what} holds {decode(key)!r} more than once.")
    return list(keys)


def integer(value: int, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an int, not {value!r:.100}.")
    return int(value)


def round_key(run: str, round_number: int) -> tuple[bytes, int]:
    number = integer(round_number, "round_number")
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"round_number must fit in 64 bits, but is {number}.")
    return encode(run, "run"), number


@contextlib.contextmanager
def naming(client_id: str, problem: str = "") -> Iterator[None]:
    """Says which client an error is about."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SerializationError) or type(error) in (TypeError, ValueError):
            raise type(error)(f"Client {client_id!r}{problem and ' '}{problem}: {error}") from error
        raise
