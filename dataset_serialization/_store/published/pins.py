"""Encodes a pinned round for the index file."""

from typing import Any, NamedTuple

from dataset_serialization._store.published import records


class PinRecords(NamedTuple):
    """A pinned round, as the index file holds it.

    Attributes:
        clients: each client's encoded id and record.
        steps: the records of the steps.
        seed: that of the cohort, if it has one.
    """

    clients: list[tuple[bytes, bytes]]
    steps: list[bytes]
    seed: int | None

    def to_json(self) -> Any:
        clients = [[client_id.hex(), record.hex()] for client_id, record in self.clients]
        return {"clients": clients, "steps": [step.hex() for step in self.steps], "seed": self.seed}

    @classmethod
    def from_json(cls, node: Any) -> "PinRecords":
        clients = [(bytes.fromhex(name), _record(record)) for name, record in node["clients"]]
        if len(dict(clients)) != len(clients) or type(node["seed"]) not in (int, type(None)):
            raise ValueError("a round repeats a client, or its seed is no integer")
        return cls(clients, list(map(_record, node["steps"])), node["seed"])


def _record(text: str) -> bytes:
    return records.from_hex(text, records.RECORD_BYTES)
