"""Writes and reads the tables of pinned rounds."""

from collections.abc import Sequence

from dataset_serialization._errors import CorruptDataError, parsing
from dataset_serialization._store.core import arguments
from dataset_serialization._store.core.source import Pin
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.sqlite import clients, contents, schema
from dataset_serialization._store.sqlite.connection import Connection

_THE_ROUND = "run = ? AND number = ?"


def pin(
    connection: Connection, run: str, number: int, cohort: dict[str, int], steps: Sequence[Stored], seed: int | None
) -> None:
    """Adds a round, or raises `ValueError` if it is pinned. `cohort` maps each id to its row in `contents`."""
    key = arguments.encode(run), number
    if connection.value(f"SELECT 1 FROM rounds WHERE {_THE_ROUND}", *key):
        described = arguments.describe_round(run, number)
        raise ValueError(f"The store has already pinned {described}. Unpin it first, or use another run.")
    rows = [(*key, position, arguments.encode(name), cohort[name]) for position, name in enumerate(cohort)]
    connection.run_for_each("INSERT INTO pins VALUES (?, ?, ?, ?, ?)", rows)
    for position, step in enumerate(steps):
        connection.run("INSERT INTO steps VALUES (?, ?, ?, ?)", *key, position, contents.add(connection, step))
    seed_text = None if seed is None else str(seed)  # A seed may have more than 64 bits.
    connection.run("INSERT INTO rounds VALUES (?, ?, ?, ?, ?)", *key, len(cohort), len(steps), seed_text)


def pinned(connection: Connection, run: str, number: int, known: contents.Graphs) -> Pin:
    """Reads a round, and checks that none of its clients or steps is missing."""
    key, described = (arguments.encode(run), number), arguments.describe_round(run, number)
    rows = connection.run(
        f"SELECT size, steps, seed FROM {schema.table(connection, 'rounds')} WHERE {_THE_ROUND}", *key
    )
    if not rows:
        raise arguments.not_pinned(run, number)
    [(size, step_count, seed)] = rows
    query = f"SELECT client, content, {contents.FACT_COLUMNS} FROM pins LEFT JOIN contents ON id = content"
    cohort = list(map(clients.entry, connection.run(f"{query} WHERE {_THE_ROUND} ORDER BY position", *key)))
    if (distinct := len({entry.client_id for entry in cohort})) != size:
        raise CorruptDataError(f"The store is damaged: {described} has {distinct} of {size} clients.")
    query = f"SELECT content FROM steps WHERE {_THE_ROUND} ORDER BY position"
    steps = connection.run(query, *key) if connection.version > 1 else []
    if len(steps) != step_count:
        raise CorruptDataError(f"The store is damaged: {described} has {len(steps)} of {step_count} steps.")
    with parsing(f"the seed of {described}"):
        seed = None if seed is None else int(seed)
    return Pin(cohort, [contents.get(connection, content, known) for (content,) in steps], seed)


def unpin(connection: Connection, run: str, number: int) -> None:
    """Deletes a round, and the contents that only it used."""
    key = arguments.encode(run), number
    if not connection.value(f"SELECT 1 FROM rounds WHERE {_THE_ROUND}", *key):
        raise arguments.not_pinned(run, number)
    connection.run(f"DELETE FROM rounds WHERE {_THE_ROUND}", *key)
    for table in ("pins", "steps"):
        used = connection.run(f"SELECT content FROM {table} WHERE {_THE_ROUND}", *key)
        connection.run(f"DELETE FROM {table} WHERE {_THE_ROUND}", *key)
        contents.release(connection, (content for (content,) in used))


def numbers(connection: Connection, run: str) -> list[int]:
    """Returns the numbers of the run's rounds, in order."""
    query = "SELECT number FROM rounds WHERE run = ? ORDER BY number"
    return [number for (number,) in connection.run(query, arguments.encode(run, "run"))]


def runs(connection: Connection) -> list[str]:
    """Returns the names of the runs, in order."""
    return [arguments.decode(run) for (run,) in connection.run("SELECT DISTINCT run FROM rounds ORDER BY run")]
