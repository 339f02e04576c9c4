"""Replaces a store's root, so that of any writers who began at the same root, one wins whole.

No lock is taken, since a killed writer would keep it. A writer announces its root in a `commit-` file, lists the
folder, checks that the root is still its base, and only then replaces the root. So of two writers, at least one sees
the other's announcement or its root.

- Where files can be renamed, the announcement itself becomes the root, and a writer first removes the others'. A rival
  who has already made its check then has nothing to rename.
- Elsewhere the root is written, with a condition if the server takes one. A server may ignore that, so a writer who
  sees a rival's announcement afterwards removes no file.

The winner removes only files that it listed before it won. Whoever wrote those began at an earlier root and can no
longer win, and later writers make other names (see `Folder.salt`).
"""

import contextlib
import errno
import secrets
import time
from collections.abc import Iterable, Mapping

from dataset_serialization._store.core import arguments
from dataset_serialization._store.published import folder as folders
from dataset_serialization._store.published import records
from dataset_serialization._store.published.folder import Folder

_ATTEMPTS = 8
_PAUSE_MILLISECONDS = 20  # The longest pause after the first attempt. It doubles with each.
_TIME_BYTES = 5  # An announcement's name starts with the time.
_ABANDONED_SECONDS = 24 * 3600


def install(folder: Folder, version: bytes, needed: Mapping[str, int]) -> set[str]:
    """Makes `version` the root, given the size of each file that it needs. Returns the files that may now be removed.

    Raises:
        FileExistsError: another writer has won, or the file system cannot replace the root.
    """
    for attempt in range(_ATTEMPTS):
        digest = int(time.time()).to_bytes(_TIME_BYTES, "big") + secrets.token_bytes(records.DIGEST_BYTES - _TIME_BYTES)
        announcement = folders.name_of(folders.COMMIT, digest)
        try:
            folder.location.write(folder.path_of(announcement), [version])
            removable = _attempt(folder, version, needed, announcement)
        finally:
            with contextlib.suppress(OSError):
                folder.remove([announcement])
        if removable is not None:
            return removable
        time.sleep(secrets.randbelow(_PAUSE_MILLISECONDS << attempt) / 1000)
    raise FileExistsError(errno.EEXIST, "Other writers keep interrupting this one. Try again", folder.shown)


def lost(folder: Folder) -> FileExistsError:
    """Returns the error for a writer whom another has overtaken."""
    return FileExistsError(errno.EEXIST, "Another writer has changed the store meanwhile", folder.shown)


def _attempt(folder: Folder, version: bytes, needed: Mapping[str, int], announcement: str) -> set[str] | None:
    """Tries once to install the root. Returns the removable files, or None if a rival removed the announcement."""
    location, listing = folder.location, folder.listing()
    rivals = [name for name in listing if folders.kind_of(name) == folders.COMMIT and name != announcement]
    rivals_can_win = True
    if location.can_rename:
        with contextlib.suppress(PermissionError):
            folder.remove(rivals)
            rivals_can_win = False
    condition = {}
    with contextlib.suppress(FileNotFoundError):  # Asked before the root is read, so that it is of no later root.
        condition = location.condition_of_no_change(folder.path_of(folders.ROOT), exists=folder.base is not None)
    if _has_won(folder, version):  # An engine may run a commit twice.
        return set()
    if missing := [name for name, size in needed.items() if listing.get(name) != size]:
        raise RuntimeError(
            f"The new store's files {arguments.some_of(missing)} are not in {folder.shown!r}, so it was not "
            "committed. Every worker must reach the same folder."
        )
    folder.sync()
    if location.can_rename:
        if not _rename_to_root(folder, version, announcement):
            return None
    else:
        _write_root(folder, version, condition)
    folder.sync()
    if rivals_can_win and (_has_live_rival(folder.listing(), announcement) or folder.root_bytes() != version):
        return set()
    return {name for name in listing if folders.kind_of(name) and name not in needed and name != announcement}


def _has_won(folder: Folder, version: bytes) -> bool:
    """Returns whether the root is this writer's, and raises if it is neither that nor the base."""
    present = folder.root_bytes()
    if present not in (version, folder.base):
        raise lost(folder)
    return present == version


def _rename_to_root(folder: Folder, version: bytes, announcement: str) -> bool:
    """Renames the announcement to the root, and returns False if it was gone. A rename can fail in silence."""
    try:
        folder.location.move(folder.path_of(announcement), folder.path_of(folders.ROOT))
    except OSError as error:
        if not _has_won(folder, version) and not isinstance(error, FileNotFoundError):
            raise
    return _has_won(folder, version)


def _write_root(folder: Folder, version: bytes, condition: Mapping[str, str]) -> None:
    """Writes the root in place, under the condition if the server knows it."""
    location, path = folder.location, folder.path_of(folders.ROOT)
    if condition:
        try:
            return location.call(lambda filesystem: filesystem.pipe_file(path, version, **condition))
        except OSError as error:
            if _has_won(folder, version):  # Only the answer was lost.
                return
            if isinstance(error, ConnectionError):
                raise
            # The root has not changed, so it is the condition that the server or its library does not know.
    location.replace(path, [version], folder.new_partial_path())


def _has_live_rival(listing: Iterable[str], announcement: str) -> bool:
    """Returns whether another writer has announced a root, lately enough that it may still write it."""
    others = (name for name in listing if folders.kind_of(name) == folders.COMMIT and name != announcement)
    times = (int(name.partition("-")[2][: 2 * _TIME_BYTES], 16) for name in others)
    return any(time.time() - announced < _ABANDONED_SECONDS for announced in times)
