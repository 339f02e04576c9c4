"""Parses the command line and reports errors. It imports the commands only once there is work to do."""

import contextlib
import dataclasses
import importlib
import math
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

from dataset_serialization._errors import printable
from dataset_serialization._version import VERSION

PROGRAM = "dataset-serialization"
USAGE = f"""\
Looks inside serialized tf.data datasets and client stores.

usage: {PROGRAM} COMMAND ...

  inspect [--json] FILE                      describe a blob or a store; runs nothing
  inspect [--json] --by FIELD STORE          read the clients, and draw their labels as a heat map
  head [-n N] FILE [CLIENT]                  print the first N elements (5 by default)
  verify FILE...                             check every checksum and the load policy; runs nothing
  diff A B                                   say which stages, tensors or clients differ; runs nothing
  convert [--overwrite] IN OUT               write a blob, a store, a blob of TensorFlow Federated
                                             or a Dataset.save folder in today's format
  convert [--key COLUMN] IN OUT              turn Parquet into a blob, or with --key into a store, and
                                             either into Parquet: end OUT with .parquet

  Any FILE may be a URL. A store at a URL or in a folder is a published one: end OUT with / to make one.

  --read_from          a folder or a file that the pipeline may read; repeat it for each one.
                       By default it reads no file outside the blob.
  --allow              what else it may do, as A,B: read_files (any file), write_files, network, an op's name
  --overwrite          let convert replace what is at OUT
  --columns            the columns of Parquet to read, as A,B
  --text               the string fields to write to Parquet as text, as A,B
  --client             the client of a store, in place of CLIENT
  --compression        none (the default) or deflate
  --saved_compression  GZIP or SNAPPY, if Dataset.save was given one
  --help, --version
"""


@dataclasses.dataclass(frozen=True)
class _Command:
    """The number of operands and the flags that a subcommand accepts."""

    fewest_operands: int
    most_operands: float
    flags: tuple[str, ...]


_POLICY = ("allow", "read_from")
_COMMANDS = {
    "inspect": _Command(1, 1, ("json", "by", *_POLICY)),
    "head": _Command(1, 2, ("n", "client", *_POLICY)),
    "verify": _Command(1, math.inf, _POLICY),
    "diff": _Command(2, 2, ()),
    "convert": _Command(2, 2, ("compression", "saved_compression", "overwrite", "key", "columns", "text", *_POLICY)),
}


def _define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    for name in ("json", "overwrite", "version"):
        flags.DEFINE_bool(name, False, "", flag_values=values)
    flags.DEFINE_bool("help", False, "", short_name="h", flag_values=values)
    flags.DEFINE_integer("n", 5, "", lower_bound=0, flag_values=values)
    for name in ("by", "client", "key"):
        flags.DEFINE_string(name, None, "", flag_values=values)
    for name in ("columns", "text"):
        flags.DEFINE_list(name, None, "", flag_values=values)
    for name in ("allow", "read_from"):
        flags.DEFINE_multi_string(name, [], "", flag_values=values)
    flags.DEFINE_enum("compression", "none", ["none", "deflate"], "", flag_values=values)
    flags.DEFINE_enum("saved_compression", None, ["GZIP", "SNAPPY"], "", flag_values=values)
    return values


def main(arguments: Sequence[str]) -> int:
    """Runs the command, and returns the exit status: 1 if the work failed, and 2 if the command line is wrong.

    `diff` follows diff(1) instead: 1 if its operands differ, and 2 for any error.
    """
    values = _define_flags()
    try:
        _, *words = values([PROGRAM, *arguments])
        if values.help or values.version:
            print(USAGE if values.help else f"{PROGRAM} {VERSION}\n", end="")
            return 0
        options = _options_for(words, values)
    except flags.Error as error:
        _report("error", f"{error} (see {PROGRAM} --help)")
        return 2
    with warnings.catch_warnings(record=True) as caught, _progress_on_stderr(), _silenced():
        commands = importlib.import_module("dataset_serialization._cli.commands")
        outcome = commands.run(words[0], words[1:], options)
    outcome.show()
    for warning in caught if not outcome.errors else ():
        if warning.category is UserWarning:
            _report("warning", str(warning.message))
    for error_line in outcome.errors:
        _report("error", error_line)
    if words[0] == "diff":
        return 2 if outcome.errors else int(bool(outcome.results))
    return 1 if outcome.errors else 0


def _options_for(words: list[str], values: flags.FlagValues) -> dict[str, Any]:
    """Checks a subcommand's operands and flags, and returns the values of the flags that it accepts."""
    if not words or words[0] not in _COMMANDS:
        raise flags.Error(f"The command must be one of {', '.join(_COMMANDS)}")
    command = _COMMANDS[words[0]]
    if not command.fewest_operands <= len(words) - 1 <= command.most_operands:
        raise flags.Error(f"{words[0]} does not take {len(words) - 1} operands")
    for name in values:
        if values[name].present and name not in command.flags:
            raise flags.Error(f"{words[0]} does not take --{name}")
    options: dict[str, Any] = {name: values[name].value for name in command.flags}
    if "allow" in options:
        options["allow"] = [name.strip() for group in options["allow"] for name in group.split(",") if name.strip()]
    return options


def _report(kind: str, message: str) -> None:
    """Prints an error or a warning on stderr, as one escaped line."""
    print(f"{PROGRAM}: {kind}: {printable(' '.join(message.split()))}", file=sys.stderr)


@contextlib.contextmanager
def _progress_on_stderr() -> Iterator[None]:
    """Gives progress bars their own way to the terminal, which `_silenced` leaves open."""
    progress = importlib.import_module("dataset_serialization._progress")
    with open(os.dup(2), "w", errors="replace") as terminal, progress.drawing_on(terminal):
        yield


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Discards everything that is written to stdout and stderr.

    It redirects the file descriptors too, because TensorFlow's logs and `tf.print` write straight to them.
    """
    with open(os.devnull, "w") as nowhere, contextlib.ExitStack() as restore:
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            restore.callback(os.close, saved)
            restore.callback(os.dup2, saved, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        with contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
            yield


def run() -> None:
    """Runs the command with the process's arguments, and exits. This is the entry point of the installed program."""
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 1
    sys.exit(status)
