"""The second step of writing, which the driver takes: the receipts become an index, and a root makes it the store."""

import contextlib
import errno
from collections.abc import Iterable, Iterator
from typing import Any

from dataset_serialization._errors import warn
from dataset_serialization._io import urls
from dataset_serialization._store.core import arguments
from dataset_serialization._store.published import election, records
from dataset_serialization._store.published import folder as folders
from dataset_serialization._store.published.folder import Folder
from dataset_serialization._store.published.ledger import Ledger
from dataset_serialization._store.published.pages import TreeWriter
from dataset_serialization._store.published.pins import PinRecords
from dataset_serialization._store.published.root import Root
from dataset_serialization._store.published.shards import NewFile, Receipt

Rounds = Iterable[tuple[str, int, PinRecords]]


def prepare(location: urls.Location, may_exist: bool, remedy: str) -> tuple[Folder, dict[str, int]]:
    """Checks that a store may be written there, and makes the folder. Returns it with its base, and its listing."""
    folder = Folder(location)
    listing = folder.listing()
    others = sorted(name for name in listing if not folders.kind_of(name) and not name.startswith("."))
    if others and folders.ROOT not in listing:
        problem = f"The folder holds other things than a store ({arguments.some_of(others)}). Give an empty one"
        raise FileExistsError(errno.EEXIST, problem, folder.shown)
    if not may_exist and (folders.ROOT in listing or names_of(folders.RECEIPT, listing)):
        held = "a store" if folders.ROOT in listing else "the work of an unfinished build_store"
        raise FileExistsError(errno.EEXIST, f"The folder holds {held}. {remedy}", folder.shown)
    folder.create()
    return Folder(location, folder.root_bytes() if folders.ROOT in listing else None), listing


@contextlib.contextmanager
def noticing_rivals(folder: Folder) -> Iterator[None]:
    """Names the cause when files that a writer needs vanish because another writer has won and removed them."""
    try:
        yield
    except (FileNotFoundError, folders.ReplacedError) as error:
        is_about_folder = isinstance(error, folders.ReplacedError) or error.filename == folder.shown
        if is_about_folder and folder.root_bytes() != folder.base:
            raise election.lost(folder) from None
        raise


def names_of(kind: str, listing: Iterable[str]) -> list[str]:
    return sorted(name for name in listing if folders.kind_of(name) == kind)


class Commit:
    """Until `finish` writes the root, readers see the store that was there before.

    Attributes:
        element_spec: as JSON. If it is None, the first receipt sets it.
        shard_sizes: of every shard that a record may point to, by digest.
    """

    def __init__(self, folder: Folder, element_spec: Any = None) -> None:
        self._folder, self.element_spec = folder, element_spec
        self.ledger = Ledger()
        self.shard_sizes: dict[bytes, int] = {}

    def add(self, receipt: Receipt) -> None:
        if self.element_spec is None:
            self.element_spec = receipt.element_spec
        if receipt.element_spec != self.element_spec:
            raise ValueError(
                f"The shards in {self._folder.shown!r} differ in their element spec, so two builds have written there. "
                "Delete the folder, and build again."
            )
        self.shard_sizes[receipt.shard] = receipt.size
        self.ledger.add(receipt.clients, receipt.graphs)

    def finish(self, metadata: bytes = b"", rounds: Rounds = ()) -> None:
        """Writes the index and the root, and then removes the files that the new store does not use.

        Raises:
            FileExistsError: another writer has changed the store since this one began. Its store stays.
        """
        root, sizes = self._write_index(metadata, rounds)
        unused = election.install(self._folder, root.encode(), sizes)
        receipts = names_of(folders.RECEIPT, unused)
        try:
            self._folder.remove(receipts)  # First, so that none outlives its shard.
            self._folder.remove(sorted(unused.difference(receipts)))
        except OSError as error:
            warn(f"The store is written, but files that it does not use stay until the next write. {error}")

    def _write_index(self, metadata: bytes, rounds: Rounds) -> tuple[Root, dict[str, int]]:
        """Returns the root, and the size of each file that it leads to."""
        with contextlib.closing(NewFile(self._folder)) as file:

            def append(value: Any) -> records.Extent:
                return file.append([records.pack_document(value)])

            tree, used = TreeWriter(lambda page: file.append([page])), set()
            for client_id, record in self.ledger.in_order():
                tree.add(client_id, record)
                used.update(records.shards_of(record))
            clients, height, top = tree.finish()
            runs: dict[str, dict[int, str]] = {}
            for run, number, pin in rounds:
                runs.setdefault(arguments.encode(run).hex(), {})[number] = append(pin.to_json()).packed().hex()
                used.update(*map(records.shards_of, [*dict(pin.clients).values(), *pin.steps]))
            shards = {shard: self.shard_sizes[shard] for shard in sorted(used)}
            listed = {shard.hex(): size for shard, size in shards.items()}
            extents = append(self.element_spec), file.append([metadata]), append(runs), append(listed)
            index = file.upload(folders.INDEX)
        sizes = {folders.name_of(folders.SHARD, shard): size for shard, size in shards.items()}
        sizes[folders.name_of(folders.INDEX, index)] = file.size
        return Root(index, sum(sizes.values()), clients, height, top, *extents), sizes

    def close(self) -> None:
        self.ledger.close()
