"""Gathers each client's rows from a table of pooled examples, in bounded memory.

Picking a few clients' rows from all over a large file would read nearly every page of it, again for each few clients.
So such a table is first rewritten as *runs* of a few megabytes, each sorted by client, as an external sort does. The
rows of neighbouring clients then lie together in each run.
"""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dataset_serialization._progress import progress
from dataset_serialization._rows import strings
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.spooling import Spooler
from dataset_serialization._rows.table import Table
from dataset_serialization._rows.writing import TableWriter
from dataset_serialization._store.partitioning.schemes import Partition

_GATHERED_BYTES = 2**23  # Of the clients that are gathered at once, and of a run.
_MOST_UNSORTED_BYTES = 2**26  # A file up to this size may be resident as a whole.
_COUNTED_AT_ONCE = 2**20


class Assignment(NamedTuple):
    """Says which client each example goes to.

    Attributes:
        client_ids: in sorted order.
        owners: for each example, the position of its client's id. `by_client` may reorder it.
        rows: the number of the example that each of `owners` is about, unless that is each example once, in order.
    """

    client_ids: list[str]
    owners: np.ndarray
    rows: np.ndarray | None = None

    @classmethod
    def of_partition(cls, client_ids: list[str], partition: Partition, count: int) -> "Assignment":
        """Returns what a partitioner has dealt out of `count` examples, with no `rows` if that is possible."""
        owners = np.repeat(np.arange(len(client_ids), dtype=np.min_scalar_type(len(client_ids))), partition.sizes)
        owner_of_row = np.zeros(count, owners.dtype)
        owner_of_row[partition.rows] = owners
        is_plain = len(owners) == count and np.array_equal(owner_of_row[partition.rows], owners)
        if is_plain and ((partition.rows[1:] > partition.rows[:-1]) | (owners[1:] != owners[:-1])).all():
            return cls(client_ids, owner_of_row)
        return cls(client_ids, owners, partition.rows)


def by_client(leaves: Sequence[Leaf], table: Table, assignment: Assignment) -> Iterator[tuple[Table, list[int]]]:
    """Yields the rows of the next few clients, in the assignment's order, with the bounds between them."""
    clients = len(assignment.client_ids)
    offsets = strings.offsets_of(_sizes(assignment.owners, clients))
    rows_at_once = max(1, _GATHERED_BYTES * table.count // max(table.nbytes, 1))
    edges = [0]  # The first client of each group, and lastly the number of clients.
    while edges[-1] < clients:
        fitting = int(np.searchsorted(offsets, offsets[edges[-1]] + rows_at_once, "right")) - 1
        edges.append(max(edges[-1] + 1, fitting))
    is_large_file = table.nbytes > _MOST_UNSORTED_BYTES and table.mapped_files()
    if is_large_file and assignment.rows is None:
        groups = _from_runs(leaves, table, assignment.owners, edges, rows_at_once)
    else:
        groups = _picked(leaves, table, assignment, offsets[edges], rows_at_once)
    with progress("Writing clients", clients) as advance:
        for (first, last), rows in zip(itertools.pairwise(edges), groups, strict=True):
            yield rows, (offsets[first : last + 1] - offsets[first]).tolist()
            advance(last - first)


def _sizes(owners: np.ndarray, clients: int) -> np.ndarray:
    """Returns each client's number of examples. One `bincount` would first copy all of `owners` as int64."""
    sizes = np.zeros(clients, np.int64)
    step = max(_COUNTED_AT_ONCE, clients)
    for start in range(0, len(owners), step):
        sizes += np.bincount(owners[start : start + step], minlength=clients)
    return sizes


def _picked(
    leaves: Sequence[Leaf], table: Table, assignment: Assignment, bounds: np.ndarray, rows_at_once: int
) -> Iterator[Table]:
    """Yields each group's rows, picked straight from the table. `bounds` divides the sorted examples into groups."""
    order = np.argsort(assignment.owners, kind="stable")
    order = order if assignment.rows is None else assignment.rows[order]
    is_mapped = bool(table.mapped_files())
    for start, stop in itertools.pairwise(bounds.tolist()):
        if is_mapped and stop - start > rows_at_once:
            parts = (order[at : min(stop, at + rows_at_once)] for at in range(start, stop, rows_at_once))
            yield _spooled(leaves, (table[part] for part in parts), table)
        else:
            rows = table[order[start:stop]]
            table.forget_pages()
            yield rows


def _from_runs(
    leaves: Sequence[Leaf], table: Table, owners: np.ndarray, edges: list[int], rows_at_once: int
) -> Iterator[Table]:
    """Yields each group's rows, after sorting the table and `owners` into runs."""
    last_clients = (np.array(edges[1:]) - 1).astype(np.promote_types(owners.dtype, np.min_scalar_type(edges[-1])))
    group_bounds = []  # For each run, the row at which each group starts in it, and lastly the run's end.

    def sorted_runs() -> Iterator[Table]:
        start = 0
        with progress("Sorting rows", table.count) as advance:
            for piece in table.pieces(_GATHERED_BYTES):
                own = owners[start : start + piece.count]
                order = np.argsort(own, kind="stable")
                own[:] = own[order]
                group_bounds.append(start + np.append(0, np.searchsorted(own, last_clients, "right")))
                yield piece[order]
                start += piece.count
                advance(piece.count)

    runs = _spooled(leaves, sorted_runs(), table)
    for starts, stops in itertools.pairwise(np.array(group_bounds).T):
        if (stops - starts).sum() > rows_at_once:  # One large client.
            spans = zip(starts.tolist(), stops.tolist(), strict=True)
            yield _spooled(leaves, (runs[start:stop] for start, stop in spans), runs)
        else:
            positions = strings.positions_in(starts, stops)
            rows = runs[positions[np.argsort(owners[positions], kind="stable")]]
            runs.forget_pages()
            yield rows


def _spooled(leaves: Sequence[Leaf], pieces: Iterable[Table], source: Table) -> Table:
    """Joins pieces of `source` into a table whose large columns are in temporary files."""
    with contextlib.closing(Spooler(tempfile.TemporaryFile)) as spooler:
        writer = TableWriter(leaves, spooler)
        for piece in pieces:
            writer.append(piece)
            source.forget_pages()
        return writer.finish()
