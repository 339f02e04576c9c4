"""Defines `ClientStore`, which adds writing and pinned rounds to the calls of a view."""

import dataclasses
import itertools
import numbers
import types
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from dataset_serialization import _options
from dataset_serialization._io import file_io, urls
from dataset_serialization._store import opening
from dataset_serialization._store.core import arguments, stored
from dataset_serialization._store.core.selection import Selection
from dataset_serialization._store.datasets import encoding, partitioning, pinning
from dataset_serialization._store.datasets.loading import Loader
from dataset_serialization._store.datasets.view import ClientView
from dataset_serialization._store.sqlite.database import DEFAULT_TIMEOUT
from dataset_serialization._store.sqlite.store import SqliteStore, Writer
from dataset_serialization._structure import coercion


class ClientStore(ClientView, MutableMapping[str, tf.data.Dataset]):
    """The datasets of many clients, and the rounds that used them, in one SQLite file.

    It maps ids, which are any strings, to datasets that share one element spec, and iterates in the sorted order of
    the ids. Each change is one transaction. Threads can share a store, other processes can read while one writes,
    and a pickled store opens the same file again. A dataset outlives the store that it came from.
    It has all the calls of a `ClientView`.

    Args:
        path: a local file. An fsspec URL or a local folder is a published store, which is read-only.
        mode: `"r"` reads, `"a"` creates or extends, and `"w"` starts empty. None overwrites another kind of file.
        element_spec: the containers to read the elements in. In a store that holds no data yet, it also becomes
            the shared spec, which is otherwise the first client's.
        allow: what a client's pipeline or a pinned preprocessing may do, as for `deserialize_dataset`.
        read_from: a folder or a file, or several, that they may read. By default they read no outside file.
        timeout: the seconds to wait for another writer, before `TimeoutError`.
        storage_options: for fsspec. A pickle of the store or of a view holds them.

    The other options are those of `serialize_dataset`, and apply to each client that is written.

    Raises:
        FileNotFoundError: there is no such store, or no folder to create it in.
        CorruptDataError: the file is not a store, or is damaged.
        SerializationError: the store's format is newer than this release.

    Example:
        >>> with ds.ClientStore("clients.store", "w") as store:
        ...     store["ann"] = tf.data.Dataset.range(3)
        >>> with ds.ClientStore("clients.store") as store:
        ...     [int(x) for x in store["ann"]]
        [0, 1, 2]
    """

    __module__ = "dataset_serialization"

    @_options.shows_writer_options(before="element_spec")
    def __init__(
        self,
        path: file_io.Path,
        mode: str = "r",
        *,
        element_spec: Any = None,
        allow: Iterable[str] = _options.DEFAULT_ALLOW,
        read_from: _options.ReadFrom = (),
        timeout: float = DEFAULT_TIMEOUT,
        storage_options: urls.StorageOptions = None,
        **options: Unpack[_options.WriterKeywords],
    ) -> None:
        _check_mode_and_timeout(mode, timeout)
        self._options = _options.WriterOptions(**options)
        loader = Loader(_options.permissions(allow, read_from), element_spec)
        if element_spec is not None:
            coercion.as_element_spec(element_spec, None)  # Refuses what is no spec, before "w" erases anything.
        super().__init__(Selection(opening.open_source(path, mode, timeout, storage_options)), loader, set())
        if mode == "w":
            self._file().atomically(Writer.erase)
            if self._file().storage_facts()["unused"]:
                self._file().database.vacuum(wait=False)

    # Named here too, so that `help` lists them with the store's own calls.
    element_spec = ClientView.element_spec
    cardinality = ClientView.cardinality
    sample = ClientView.sample

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The user's own notes: what JSON can hold, and NumPy arrays. Assign a dict to replace them.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.metadata = {"classes": ["cat", "dog"]}
            >>> store.metadata["classes"]
            ['cat', 'dog']
            >>> store.close()
        """
        return types.MappingProxyType(stored.unpack_metadata(self._clients.source.metadata_bytes()))

    @metadata.setter
    def metadata(self, notes: Mapping[str, Any]) -> None:
        encoded = stored.pack_metadata(notes)
        self._file().atomically(lambda writer: writer.set_metadata(encoded))

    def __setitem__(self, client_id: str, dataset: tf.data.Dataset) -> None:
        self.update([(client_id, dataset)])

    def __delitem__(self, client_id: str) -> None:
        self._file().atomically(lambda writer: writer.delete(client_id))

    def update(self, other: Any = (), /, **named: tf.data.Dataset) -> None:
        """Adds or replaces clients, from a mapping or from pairs of id and dataset: all of them, or none.

        Pairs are taken one at a time, so a generator needs the memory of only one client.

        Raises:
            ValueError: a dataset does not fit the shared spec. The message names the client and the field.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update((f"user {n}", tf.data.Dataset.range(n)) for n in (1, 2))
            >>> store.counts()
            {'user 1': 1, 'user 2': 2}
            >>> store.close()
        """
        pairs = ((key, other[key]) for key in other.keys()) if hasattr(other, "keys") else other  # noqa: SIM118
        file = self._file()

        def put_all(writer: Writer) -> None:
            for client_id, dataset in itertools.chain(pairs, named.items()):
                facts = encoding.put(file, writer, client_id, dataset, self._options, self._loader.own_spec)
                if facts.reads_outside_files:
                    self._own_clients.update(entry.key for entry in file.find([client_id]))

        file.atomically(put_all)

    def popitem(self) -> tuple[str, tf.data.Dataset]:
        """Deletes the first client and returns it, without listing the others.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> client_id, dataset = store.popitem()
            >>> client_id, list(store)
            ('ann', ['bo'])
            >>> store.close()
        """

        def pop_first(writer: Writer) -> tuple[str, tf.data.Dataset]:
            if not self:
                raise KeyError("The store has no clients.")
            [client_id] = self._clients.source.ids_at([0])
            return client_id, self.pop(client_id)

        return self._file().atomically(pop_first)

    def clear(self) -> None:
        """Deletes every client, in one transaction. Pinned rounds and the metadata stay.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> store.clear()
            >>> len(store)
            0
            >>> store.close()
        """

        def delete_all(writer: Writer) -> None:
            for client_id in self:
                writer.delete(client_id)

        self._file().atomically(delete_all)

    def add_partitioned(self, pooled: Any, key_fn: Any, *, drop_key: bool = False, if_exists: str = "error") -> None:
        """Writes one client for each key, in one transaction. Each client's elements keep their order.

        A dataset or a table is read once. Its rows wait in a temporary file, so memory holds only their keys or labels.

        Args:
            pooled: a finite dataset, a nest of arrays whose first axis counts the examples, or a table (see `tables`).
            key_fn: the name of a field, one of `dataset_serialization.partitioners`, or a function. That is given an
                element as `Dataset.map` would give it; one that TensorFlow cannot trace is called eagerly, which is
                slower. A key is one string or integer, whose text is the id.
            drop_key: whether to leave the field that `key_fn` names out of the elements.
            if_exists: what to do with a key that is a client already: "error", "replace" or "append".

        Raises:
            ValueError: a key is a client already, and `if_exists` is "error". Or `key_fn` is a partitioner, and the
                store has numbered clients that are not among its ids; call `clear()` first.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.add_partitioned({"user": ["ann", "bo", "ann"], "stars": [5, 3, 4]}, "user")
            >>> store.counts()
            {'ann': 2, 'bo': 1}
            >>> store.close()
        """
        partitioning.add(self._file(), pooled, key_fn, drop_key, if_exists, self._options, self._loader)

    def pin_round(
        self,
        round_number: int,
        client_ids: Iterable[str],
        run: str = "default",
        *,
        seed: int | None = None,
        check_files: bool = True,
    ) -> None:
        """Keeps these clients' data as it is now, with no copy, whatever happens to the clients later.

        With a `seed`, `round` gives what `cohort` does. With none, it gives what `store[id]` does. A round that could
        not be had again is refused. The arguments are those of `ClientView.pin_round`.

        Raises:
            ValueError: the run has pinned this round with other content, a client needs a `seed`, or another cause that
                `ClientView.pin_round` lists.
            KeyError: an id is not in the store.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> store.pin_round(1, ["ann", "bo"])
            >>> del store["ann"]
            >>> list(store.round(1))
            ['ann', 'bo']
            >>> store.close()
        """
        checked_seed = None if seed is None else arguments.integer(seed, "seed")
        self._pin(round_number, client_ids, run, checked_seed, check_files)

    def unpin_round(self, round_number: int, run: str = "default") -> None:
        """Forgets a pinned round, and any data that only it used. Raises `KeyError` if it is not pinned.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> store.pin_round(1, ["ann"])
            >>> store.unpin_round(1)
            >>> store.rounds()
            []
            >>> store.close()
        """
        self._file().atomically(lambda writer: writer.unpin(*arguments.round_key(run, round_number)))

    def round(self, round_number: int, run: str = "default") -> dict[str, tf.data.Dataset]:
        """Returns the cohort as it was pinned: its order, its data, and any split, preprocessing and seed.

        Raises:
            KeyError: the round is not pinned.
            SerializationError: an outside file has changed since the pin, or the pin is from a newer release.
            NotAllowedError: a client or the pinned preprocessing needs more than `allow` and `read_from` grant.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> store.pin_round(1, ["bo"])
            >>> store["bo"] = tf.data.Dataset.range(100)
            >>> [int(x) for x in store.round(1)["bo"]]
            [0, 1]
            >>> store.close()
        """
        return pinning.replay(self._clients.source, self._loader, *arguments.round_key(run, round_number))

    def rounds(self, run: str = "default") -> list[int]:
        """Returns the numbers of the run's pinned rounds, in order.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> store.pin_round(3, ["ann"], run="baseline")
            >>> store.rounds("baseline")
            [3]
            >>> store.close()
        """
        return self._clients.source.rounds(arguments.client_id(run, "run"))

    def runs(self) -> list[str]:
        """Returns the names of the runs that have a pinned round, in order.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> store.pin_round(3, ["ann"], run="baseline")
            >>> store.runs()
            ['baseline']
            >>> store.close()
        """
        return self._clients.source.runs()

    def compact(self) -> None:
        """Gives back the space that nothing uses. While it works, it needs room for two copies of what remains.

        It waits up to `timeout` for the reads in progress, and warns if one has kept the file from shrinking.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store.update(ann=tf.data.Dataset.range(4), bo=tf.data.Dataset.range(2))
            >>> del store["ann"]
            >>> store.compact()
            >>> store.close()
        """
        self._file().database.vacuum()

    def close(self) -> None:
        """Closes the store and its views. Every change is saved already; the last to close leaves one file.

        Example:
            >>> store = ds.ClientStore("clients.store", "w")
            >>> store["ann"] = tf.data.Dataset.range(2)
            >>> dataset = store["ann"]
            >>> store.close()
            >>> [int(x) for x in dataset]
            [0, 1]
        """
        self._clients.source.close()

    def __enter__(self) -> "ClientStore":
        self._clients.source.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        source = self._clients.source
        return f"ClientStore({source.location!r}, {'a' if source.state().get('writable') else 'r'!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "options": dataclasses.asdict(self._options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # A copy neither creates nor empties a store, whatever the original's mode.
        self._options = _options.WriterOptions(**state["options"])

    def _file(self) -> SqliteStore:
        """Returns the SQLite store to write to, or raises if this store is published."""
        return opening.for_writing(self._clients.source)


def _check_mode_and_timeout(mode: str, timeout: float) -> None:
    if mode not in ("r", "a", "w"):
        raise (ValueError if isinstance(mode, str) else TypeError)(f"mode must be 'r', 'a' or 'w', not {mode!r}.")
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}.")
    if not timeout >= 0:
        raise ValueError(f"timeout must be zero or more, not {timeout}.")
