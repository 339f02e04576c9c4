"""Runs a subcommand, and collects what it has to show. Inspecting a store needs no TensorFlow, so none is imported."""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import rich.console

from dataset_serialization._cli import stores
from dataset_serialization._container import notes
from dataset_serialization._errors import LibraryNotImportedError, printable
from dataset_serialization._io import urls
from dataset_serialization._options import Policy, permissions


@dataclasses.dataclass
class Outcome:
    """What a command produced. A result is a line of plain text or something that rich draws."""

    results: list[Any] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)

    def show(self) -> None:
        """Prints the results. The caller reports the errors."""
        for result in self.results:
            if isinstance(result, str):
                print(result)
            else:
                rich.console.Console().print(result)

    def attempt(self, path: str, work: Callable[[], list[Any]]) -> None:
        """Runs `work` and keeps its results. If it raises, keeps an error message about `path` instead."""
        try:
            self.results += work()
        except Exception as error:
            tf = sys.modules.get("tensorflow")
            message = error.message if tf and isinstance(error, tf.errors.OpError) else error
            self.errors.append(urls.shown(f"{path}: {message}"))


def run(command: str, operands: list[str], options: dict[str, Any]) -> Outcome:
    """Runs a command. `verify` runs once for each file, so that one bad file does not hide the others."""
    work: Any = {"inspect": _inspect, "head": _head, "verify": _verify, "diff": _diff, "convert": _convert}[command]
    outcome = Outcome()
    for group in [[path] for path in operands] if command == "verify" else [operands]:
        subject = " and ".join(group) if command == "diff" else group[0]
        outcome.attempt(subject, functools.partial(_call, work, group, options))
    return outcome


def _call(work: Callable[..., list[Any]], operands: list[str], options: dict[str, Any]) -> list[Any]:
    """Calls a command's function with `--allow` and `--read_from` joined into one `policy`.

    If the pipeline has ops of tensorflow_text, that library is imported.
    """
    if "allow" in options:
        options = dict(options)
        options["policy"] = permissions(options.pop("allow"), options.pop("read_from"))
    try:
        return work(*operands, **options)
    except LibraryNotImportedError:
        from dataset_serialization._graph.read import prepare

        return prepare.importing_libraries(lambda: work(*operands, **options))


def _inspect(path: str, *, json: bool, by: str | None, policy: Policy) -> list[Any]:
    """Describes a blob or a store, as JSON or as something for rich to draw."""
    if stores.is_store(path):
        summary = stores.summary(path, by, policy)
        return [_as_json(summary) if json else stores.render(summary)]
    if by is not None:
        raise ValueError("This is not a store, so it has no clients for --by to compare.")
    from dataset_serialization import _inspection, _presentation

    info = _inspection.inspect_dataset(path)
    if not json:
        return [info]
    spec = _presentation.describe_spec(info.element_spec)
    return [_as_json({**vars(info), "element_spec": spec, "metadata": notes.for_display(info.metadata)})]


def _as_json(value: Any) -> str:
    return json.dumps(value, default=vars, indent=2)


def _head(path: str, operand: str | None = None, *, n: int, policy: Policy, client: str | None) -> list[str]:
    """Returns the first `n` elements of a blob, or of a store's client. The id is `operand` or `--client`."""
    from dataset_serialization import _presentation
    from dataset_serialization._cli import blobs

    client = operand if client is None else client
    if stores.is_store(path):
        if client is None:
            raise ValueError("This is a store. Give a client's id after the file.")
        dataset = stores.client(path, client, policy)
    elif client is not None:
        raise ValueError("This is not a store, so it has no clients.")
    else:
        dataset, _ = blobs.load(path, policy)
    return [printable(_presentation.describe_element(element)) for element in dataset.take(n)]


def _verify(path: str, *, policy: Policy) -> list[str]:
    """Checks the checksums of a blob or a store, and that the policy allows its pipelines."""
    from dataset_serialization._cli import blobs

    if stores.is_store(path):
        stores.verify(path, policy.allow, policy.read_from)
    else:
        blobs.verify(path, policy)
    return [f"{printable(urls.shown(path))}: ok"]


def _diff(first: str, second: str) -> list[str]:
    """Returns a line for each difference between two blobs or two stores."""
    from dataset_serialization._cli import blobs, differences

    are_stores = stores.is_store(first), stores.is_store(second)
    if all(are_stores):
        return list(map(printable, differences.between_stores(first, second)))
    with blobs.opened(second if are_stores[0] else first) as one:
        if any(are_stores):
            raise ValueError("Only one of them is a store. Give two stores, or two blobs.")
        with blobs.opened(second) as other:
            return list(map(printable, differences.between_blobs(one, other)))


def _convert(source: str, target: str, **options: Any) -> list[str]:
    from dataset_serialization._cli import converting

    converting.convert(source, target, converting.Flags(**options))
    return []
