"""Writes embedded files as members of the zip, and unpacks them to a folder for the reader."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from dataset_serialization._container import manifest, zip_writer
from dataset_serialization._container.manifest import FileEntry
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._errors import CorruptDataError, NotAllowedError, SerializationError, parsing, warn
from dataset_serialization._graph.ir import path_functions, path_maps
from dataset_serialization._graph.ir.pipeline import File, Pipeline
from dataset_serialization._io import file_io, temporary
from dataset_serialization._options import READ_FILES
from dataset_serialization._saved_model.tensor_members import ASSETS
from dataset_serialization._tensorflow import protos, tensors

_SAVED_METADATA = "snapshot.metadata"
_MAX_METADATA_BYTES = 2**20


def subfolder(group: int) -> str:
    """Returns the folder among the assets that holds the files of one path function."""
    return f"files/{group}"


def _places(entries: Sequence[FileEntry]) -> list[str]:
    """Returns where each file is among the assets. No part of it is the file's own name."""
    names = path_functions.copy_names([entry.path for entry in entries]) if entries else []
    parts = ((subfolder(entry.group), name, entry.inside) for entry, name in zip(entries, names, strict=True))
    return ["/".join(filter(None, place)) for place in parts]


def entries(groups: Sequence[Sequence[File]]) -> list[FileEntry]:
    """Returns the manifest's entry for each embedded file. A group is the files of one path function."""
    for file in (file for files in groups for file in files if not manifest.is_plain_name(file.inside)):
        raise SerializationError(f"{file.source!r} is not a file of Dataset.save. Move it out of the folder.")
    return [FileEntry(f.path, f.size or 0, f.inside, group) for group, files in enumerate(groups) for f in files]


def members(groups: Sequence[Sequence[File]]) -> Iterator[zip_writer.Member]:
    """Yields a member for each embedded file, which is read only when the member is written."""
    for file, place in zip((file for files in groups for file in files), _places(entries(groups)), strict=True):
        yield zip_writer.Member(f"{ASSETS}/{place}", functools.partial(_contents, file), file.size or 0)


def _contents(file: File) -> Iterator[bytes]:
    size = 0
    for chunk in file_io.read_chunks(file.source):
        size += len(chunk)
        yield chunk
    if size != file.size:
        raise SerializationError(f"{file.source!r} changed while it was being embedded. Write the dataset again.")


def check_present(archive: Archive, files: Sequence[FileEntry]) -> list[tuple[FileEntry, str]]:
    """Returns each embedded file with its place, after checking that the zip has it at the declared size."""
    placed = list(zip(files, _places(files), strict=True))
    folders = {
        place.rsplit("/", depth)[0] for entry, place in placed for depth in range(1, 2 + entry.inside.count("/"))
    }
    if len({place for _, place in placed} - folders) != len(placed):
        raise CorruptDataError("The blob's manifest gives two files the same place.")
    for entry, place in placed:
        if archive.size_of(f"{ASSETS}/{place}") != entry.size:
            raise CorruptDataError(f"The blob's copy of {entry.path!r} does not have the size that the manifest gives.")
    return placed


def check_saved_datasets(archive: Archive, placed: list[tuple[FileEntry, str]]) -> None:
    """Refuses an embedded `Dataset.save` folder whose metadata leads out of it.

    TensorFlow reads the elements from the subfolder that the metadata names, and takes that name for a pattern.
    """
    for entry, place in placed:
        # Some file systems do not tell capitals from small letters.
        if entry.inside.casefold() == _SAVED_METADATA:
            with parsing(f"the metadata of {entry.path!r}"):
                data = archive.read(f"{ASSETS}/{place}", _MAX_METADATA_BYTES)
                subfolder_name = protos.SnapshotMetadata.FromString(data).run_id
            if not re.fullmatch(r"[\w-]+", subfolder_name, re.ASCII):
                raise NotAllowedError(
                    f"The blob's copy of {entry.path!r} takes its elements from {subfolder_name!r:.200}, which may lie "
                    f"outside the blob. If you trust the sender, pass allow={(READ_FILES,)!r}."
                )


def unpack(archive: Archive, placed: list[tuple[FileEntry, str]], pipeline: Pipeline) -> None:
    """Writes the files to a folder that is removed when the last dataset or iterator that uses it is gone."""
    owner = tensors.aligned_buffer(1)
    folder, remove = temporary.new_folder(owner.base)
    pipeline.keep_alive += [tensors.adopt(owner, tf.uint8, [1])]
    functions = list(pipeline.embedded)
    try:
        for entry, place in placed:
            target = os.path.join(folder, place)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with open(target, "xb") as file:
                file.writelines(archive.chunks(f"{ASSETS}/{place}"))
            pipeline.embedded[functions[entry.group]].append(File(entry.path, entry.size, entry.inside, target))
    except BaseException:
        remove()
        raise
    point_at(folder, pipeline)


def point_at(folder: str, pipeline: Pipeline) -> None:
    """Replaces the blob's path functions, so that they can lead nowhere but into `folder`."""
    for group, name in enumerate(pipeline.embedded):
        function = path_functions.in_folder(os.path.join(folder, subfolder(group)))
        pipeline.library[name] = path_functions.named_like(function, pipeline.library[name])


def warn_about_outside(sizes: Mapping[str, int | None], path_map: path_maps.Rules = ()) -> None:
    """Warns of the outside files that are missing here, or whose size is not the one that the writer saw."""
    if not sizes:
        return
    paths = list(map(os.fsdecode, path_maps.apply(path_map, list(map(os.fsencode, sizes))))) if path_map else sizes
    problems, found = [], file_io.local_sizes(paths)
    for path, size in zip(paths, sizes.values(), strict=True):
        if found[path] is None and not file_io.has_scheme(path):
            problems.append(f"{path!r} is missing")
        elif None not in (size, found[path]) and size != found[path]:
            problems.append(f"{path!r} differs: it has {found[path]} bytes, and had {size}")
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        warn(
            f"The dataset reads files that are not as the writer had them: {'; '.join(problems[:5])}{more}. "
            "Copy them here, load the blob with path_map if it is not in a store, or ask the sender to pass "
            "embed_files=True."
        )
