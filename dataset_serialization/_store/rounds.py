"""Pinned rounds: for each, its clients' ids and the content that they had."""

from collections.abc import Sequence

from dataset_serialization._errors import CorruptDataError, warn
from dataset_serialization._store import arguments, clients, contents
from dataset_serialization._store.connection import Connection

_NAMES_SHOWN = 5


def pin(connection: Connection, run: bytes, number: int, keys: Sequence[bytes]) -> None:
    if _size(connection, run, number) is not None:
        raise ValueError(f"The store has already pinned {describe(run, number)}. Unpin it first, or use another run.")
    cohort = {}
    for position, key in enumerate(keys):
        content, client_id = clients.content_of(connection, key), arguments.decode(key)
        with arguments.naming(client_id):
            cohort[client_id] = contents.get(connection, content)
        connection.run("INSERT INTO pins VALUES (?, ?, ?, ?, ?)", run, number, position, key, content)
    connection.run("INSERT INTO rounds VALUES (?, ?, ?)", run, number, len(keys))
    if readers := [name for name, content in cohort.items() if content.reads_outside_files]:
        _warn(run, number, readers, "read files outside the store. Write them with embed_files=True or record='all'")
    if random := [name for name, content in cohort.items() if content.draws_unseeded]:
        _warn(run, number, random, "draw unseeded random numbers. Pass seed=, or write them with record='all'")


def cohort(connection: Connection, run: bytes, number: int) -> dict[str, int]:
    """Returns each client's id and content, in the order in which they were pinned."""
    size = _pinned_size(connection, run, number)
    query = "SELECT client, content FROM pins WHERE run = ? AND number = ? ORDER BY position"
    pinned = {arguments.decode(key): content for key, content in connection.run(query, run, number)}
    if len(pinned) != size:
        raise CorruptDataError(f"The store is damaged: {describe(run, number)} has {len(pinned)} of {size} clients.")
    return pinned


def unpin(connection: Connection, run: bytes, number: int) -> None:
    _pinned_size(connection, run, number)
    used = connection.run("SELECT DISTINCT content FROM pins WHERE run = ? AND number = ?", run, number)
    for table in ("pins", "rounds"):
        connection.run(f"DELETE FROM {table} WHERE run = ? AND number = ?", run, number)
    for (content,) in used:
        contents.release(connection, content)


def numbers(connection: Connection, run: bytes) -> list[int]:
    return [number for (number,) in connection.run("SELECT number FROM rounds WHERE run = ? ORDER BY number", run)]


def runs(connection: Connection) -> list[str]:
    return [arguments.decode(run) for (run,) in connection.run("SELECT DISTINCT run FROM rounds ORDER BY run")]


def describe(run: bytes, number: int) -> str:
    return f"round {number} of the run {arguments.decode(run)!r}"


def _size(connection: Connection, run: bytes, number: int) -> int | None:
    return connection.value("SELECT size FROM rounds WHERE run = ? AND number = ?", run, number)


def _pinned_size(connection: Connection, run: bytes, number: int) -> int:
    size = _size(connection, run, number)
    if size is None:
        raise KeyError(f"The store has not pinned {describe(run, number)}.")
    return size


def _warn(run: bytes, number: int, client_ids: list[str], reason: str) -> None:
    shown = ", ".join(map(repr, client_ids[:_NAMES_SHOWN]))
    if len(client_ids) > _NAMES_SHOWN:
        shown += f" and {len(client_ids) - _NAMES_SHOWN} more"
    warn(f"A replay of {describe(run, number)} could differ: the clients {shown} {reason}.")
