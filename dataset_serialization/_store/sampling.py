"""The draw behind `ClientStore.sample`. Experiments depend on it, so it never changes."""

import hashlib


def draw(population: int, size: int, round_number: int, seed: int) -> list[int]:
    """Returns the first `size` positions of a Fisher-Yates shuffle whose random numbers are SHA-256 digests."""
    if not 0 <= size <= population:
        raise ValueError(f"Cannot sample {size} of {population} clients without replacement.")
    swapped: dict[int, int] = {}
    positions = []
    for step in range(size):
        digest = hashlib.sha256(f"{seed} {round_number} {step}".encode("ascii")).digest()
        pick = step + int.from_bytes(digest, "big") % (population - step)
        positions.append(swapped.get(pick, pick))
        swapped[pick] = swapped.get(step, step)
    return positions
