"""Gathers each client's rows from a table of pooled examples, in bounded memory.

Picking a few clients' rows from all over a large file would read nearly every page of it, again for each few clients.
So such a table is sorted as an external sort does it. The clients are divided into *groups* of some megabytes. Each
*run* of rows is sorted by client and written to a temporary file, and a group is then read as one slice of each run.
"""

import contextlib
import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from dataset_serialization._progress import progress
from dataset_serialization._rows import strings, writing
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.packing import Packer
from dataset_serialization._rows.spooling import Spooler
from dataset_serialization._rows.table import Table
from dataset_serialization._store.partitioning.schemes import Partition

_GATHERED_BYTES = 2**22  # Of the clients that are picked from a table at once.
_MOST_UNSORTED_BYTES = 2**26  # A file up to this size may be resident as a whole.
_SLICE_BYTES = 2**17  # Beside so much of a run, Python's work for each slice does not count.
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
    size = table.nbytes
    sorts_in_runs = assignment.rows is None and size > _MOST_UNSORTED_BYTES and bool(table.mapped_files())
    # There is a slice for each pair of a run and a group. At this size of both, the time stays linear in the table's.
    group_bytes = math.isqrt(size * _SLICE_BYTES) if sorts_in_runs else _GATHERED_BYTES
    rows_at_once = max(1, group_bytes * table.count // max(size, 1))
    edges = [0]  # The first client of each group, and lastly the number of clients.
    while edges[-1] < clients:
        fitting = int(np.searchsorted(offsets, offsets[edges[-1]] + rows_at_once, "right")) - 1
        edges.append(max(edges[-1] + 1, fitting))
    if sorts_in_runs:
        groups = _from_runs(leaves, table, assignment.owners, edges, group_bytes)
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

    def pick(start: int, stop: int) -> Table:
        rows = table[order[start:stop]]
        table.forget_pages()
        return rows

    for start, stop in itertools.pairwise(bounds.tolist()):
        if is_mapped and stop - start > rows_at_once:  # One large client.
            yield _spooled(leaves, (pick(at, min(stop, at + rows_at_once)) for at in range(start, stop, rows_at_once)))
        else:
            yield pick(start, stop)


def _from_runs(
    leaves: Sequence[Leaf], table: Table, owners: np.ndarray, edges: list[int], run_bytes: int
) -> Iterator[Table]:
    """Yields each group's rows, after writing the table as sorted runs. It sorts `owners` as it does the rows."""
    packer = Packer(leaves)
    last_clients = (np.array(edges[1:]) - 1).astype(np.promote_types(owners.dtype, np.min_scalar_type(edges[-1])))
    row_bounds, byte_bounds = [], []  # For each run: where each group's slice starts, and lastly where the run ends.
    with tempfile.TemporaryFile() as file:
        start = 0
        with progress("Sorting rows", table.count) as advance:
            for run in table.pieces(run_bytes):
                own = owners[start : start + run.count]
                order = np.argsort(own, kind="stable")
                own[:] = own[order]
                bounds = np.append(0, np.searchsorted(own, last_clients, "right"))
                row_bounds.append(start + bounds)
                byte_bounds.append([file.tell()])
                for chunks in packer.chunks_of_runs(run[order], bounds.tolist()):
                    file.writelines(chunks)
                    byte_bounds[-1].append(file.tell())
                table.forget_pages()
                start += run.count
                advance(run.count)
        file.flush()
        rows_at, bytes_at = np.array(row_bounds).T, np.array(byte_bounds).T
        for group, (first, last) in enumerate(itertools.pairwise(edges)):
            # They are read, and not mapped: the system maps megabytes around each slice, which would add up.
            spans = zip(bytes_at[group].tolist(), bytes_at[group + 1].tolist(), strict=True)
            slices = (packer.unpack(_read(file, start, stop)) for start, stop in spans)
            if last - first == 1:  # One client, which may be of any size.
                yield _spooled(leaves, slices)
            else:
                group_owners = owners[strings.positions_in(rows_at[group], rows_at[group + 1])]
                yield writing.concatenate(leaves, slices)[np.argsort(group_owners, kind="stable")]


def _read(file: IO[bytes], start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _spooled(leaves: Sequence[Leaf], pieces: Iterable[Table]) -> Table:
    """Joins tables into one whose large columns are in temporary files."""
    with contextlib.closing(Spooler(tempfile.TemporaryFile)) as spooler:
        writer = writing.TableWriter(leaves, spooler)
        for piece in pieces:
            writer.append(piece)
        return writer.finish()
