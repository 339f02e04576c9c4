"""Sets the limits on a zip. The writer keeps to them too, so that it never writes what cannot be read."""

from dataset_serialization._errors import OversizedInputError, SizeLimitError

MAX_MEMBERS = 2_000_000
MAX_DIRECTORY_BYTES = 256 * 2**20
MAX_MANIFEST_BYTES = 512 * 2**20
_FREE_EXPANSION_BYTES = 256 * 2**20
_MAX_EXPANSION_RATIO = 100


def max_expanded_bytes(zip_size: int) -> int:
    """Returns how many bytes the members of a zip of this size may expand to."""
    return _FREE_EXPANSION_BYTES + _MAX_EXPANSION_RATIO * zip_size


def check(what: str, amount: int, limit: int, error: type[SizeLimitError] = OversizedInputError) -> None:
    """Raises `error` if a blob has more than `limit` of `what`."""
    if amount > limit:
        raise error(f"The blob has {amount} {what}, and the limit is {limit}. No option lifts it.")


def check_directory(size: int, members: int, error: type[SizeLimitError] = OversizedInputError) -> None:
    """Raises `error` if a zip's directory is too large, or lists too many members."""
    check("members", members, MAX_MEMBERS, error)
    check("bytes in its zip directory", size, MAX_DIRECTORY_BYTES, error)
