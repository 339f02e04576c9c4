"""Checking a whole store without running any client."""

from collections.abc import Iterator

from dataset_serialization import _reader
from dataset_serialization._errors import CorruptDataError, NotAllowedError, SerializationError, parsing
from dataset_serialization._progress import progress
from dataset_serialization._store import arguments, clients, contents, rounds
from dataset_serialization._store.connection import Connection
from dataset_serialization._store.database import Database
from dataset_serialization._structure import codec
from dataset_serialization._structure.coercion import check_fits

_NAMES_SHOWN = 100


def verify(database: Database, allow: frozenset[str] | None) -> None:
    """Checks every blob and SQLite's own structures. The error names the clients that fail."""
    with database.reading() as connection:
        failures: dict[str, SerializationError] = {}
        verdicts: dict[int, SerializationError | None] = {}
        spec = clients.spec_document(connection)
        total = clients.count(connection) + connection.value("SELECT count(*) FROM pins")
        with progress("Verifying clients", total) as advance:
            for name, content in _users(database, connection):
                if content not in verdicts:
                    verdicts[content] = _failure(connection, content, spec, allow)
                if failure := verdicts[content]:
                    failures[name] = failure
                advance(1)
        if failures:
            raise _summary(failures)
        if (report := connection.value("PRAGMA integrity_check(1)")) != "ok":
            raise CorruptDataError(f"The store {database.path!r} is damaged: SQLite reports {report!r}.")


def _users(database: Database, connection: Connection) -> Iterator[tuple[str, int]]:
    for client_id, content in clients.scan(database):
        yield repr(client_id), content
    for run in map(arguments.encode, rounds.runs(connection)):
        for number in rounds.numbers(connection, run):
            for client_id, content in rounds.cohort(connection, run, number).items():
                if clients.find(connection, arguments.encode(client_id)) != content:
                    yield f"{client_id!r} in {rounds.describe(run, number)}", content


def _failure(
    connection: Connection, content: int, spec: object, allow: frozenset[str] | None
) -> SerializationError | None:
    try:
        row = contents.get(connection, content)
        contents.check_digest(connection, row)
        blob = contents.open_blob(connection, content)
        _reader.verify(blob, allow)
        manifest = _reader.read_manifest(blob)
        if manifest.cardinality != row.cardinality:
            raise CorruptDataError("The store is damaged: its record of the cardinality is not the data's.")
        if manifest.element_spec != spec:  # A script's classes have two names.
            with parsing("the data with the store's element spec"):
                check_fits(*(codec.decode(document, stand_ins=True) for document in (manifest.element_spec, spec)))
    except SerializationError as error:
        return type(error)(str(error))  # Without the traceback, which holds the blob.
    return None


def _summary(failures: dict[str, SerializationError]) -> SerializationError:
    """Damage comes first, since no argument puts it right."""
    ranked = sorted(failures.items(), key=lambda item: isinstance(item[1], NotAllowedError))
    first, cause = ranked[0]
    names = [name for name, error in ranked if type(error) is type(cause)]
    shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
    state = "damaged" if isinstance(cause, CorruptDataError) else "refused"
    return type(cause)(f"{len(names):,} {state} client{'s' * (len(names) > 1)}: {shown}. Client {first}: {cause}")
