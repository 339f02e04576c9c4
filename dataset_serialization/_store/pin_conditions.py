"""What a pinned round needs besides its data to give the same elements again. See docs/store-format.md.

A pin holds its conditions as its first step, so whatever copies a pin's steps copies them too.
"""

import dataclasses
from collections.abc import Sequence

from dataset_serialization._errors import SerializationError, parsing
from dataset_serialization._store import stored
from dataset_serialization._store.file_digests import Digest, Digests
from dataset_serialization._store.stored import Facts, Stored


class NotReplayableError(SerializationError, ValueError):
    """A round would not give, or would no longer give, the elements that it was pinned with."""


@dataclasses.dataclass(frozen=True)
class Conditions:
    """The conditions of one round.

    Attributes:
        seed_rules: the version of the rules by which the pin's seed decides values, or None if it has no seed.
        files: for each client, the digests behind each outside path that no earlier client of the round opens.
    """

    seed_rules: int | None
    files: dict[str, dict[str, Digests]]

    def to_stored(self) -> Stored:
        graph = stored.make_graph({"kind": stored.CONDITIONS})
        return Stored(graph, stored.pack(graph, [], vars(self)), Facts(0)).joined()


def separate(steps: Sequence[Stored]) -> tuple[Conditions | None, Sequence[Stored]]:
    """Returns a pin's conditions, if it has any, and the steps that its clients pass through."""
    if not steps or stored.open_graph(steps[0].graph)[0]["kind"] != stored.CONDITIONS:
        return None, steps
    fields, _ = stored.unpack(steps[0].graph, steps[0].data)
    with parsing("the conditions of a pinned round"):
        rules = fields["seed_rules"]
        if rules is not None and (type(rules) is not int or rules < 1):
            raise ValueError(f"{rules!r:.50} is not a version of the seeding rules")
        files = {
            client_id: {path: {end: Digest(*noted[end]) for end in noted} for path, noted in paths.items()}
            for client_id, paths in fields["files"].items()
        }
    return Conditions(rules, files), steps[1:]
