"""Turns a value that cannot be converted into an error that names its column and its row.

The conversions work on whole arrays and raise `Unfit`, with no thought of rows. Only then is the row looked for.
"""

import bisect
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

LEAVE_OUT = "leave the column out (to_dataset and save_table take columns=[...], and convert takes --columns)"


class Unfit(Exception):
    """An array holds a value that cannot be converted exactly.

    Attributes:
        what: describes the value, as in "a missing value".
        remedy: a sentence that says what to do.
        error_class: the error that the user gets.
    """

    def __init__(self, what: str, remedy: str, error_class: type[Exception] = ValueError) -> None:
        super().__init__(what)
        self.what, self.remedy, self.error_class = what, remedy, error_class

    def in_row(self, column: str, row: int) -> Exception:
        """Returns the error for the user."""
        return self.error_class(f"The column {column!r} has {self.what} in row {row}. {self.remedy}")


def missing_value() -> Unfit:
    """Returns the refusal of a null."""
    remedy = f"Only a float can be missing, as NaN. Fill it, drop those rows, cast it to a float, or {LEAVE_OUT}."
    return Unfit("a missing value", remedy)


def time_out_of_range() -> Unfit:
    """Returns the refusal of a date or a duration that is too large or too fine."""
    what = "a time that int64 nanoseconds cannot hold (for a date, the years 1678 to 2261)"
    return Unfit(what, f"Cast it to text or an integer, or {LEAVE_OUT}.")


def unknown_type(what: str) -> Unfit:
    """Returns the refusal of values that no dtype of TensorFlow holds."""
    return Unfit(what, f"No dtype holds that exactly. Cast it to text or a number, or {LEAVE_OUT}.", TypeError)


def converted(convert: Callable[[int], T], count: int, column: str, first_row: int = 0) -> T:
    """Returns `convert(count)`, where `convert(n)` converts the first `n` rows of a column.

    If that raises `Unfit`, a binary search finds the first row that does, and the error names it. `first_row` is the
    number that the first of these rows has in the whole table.
    """

    def failure_at(row: int) -> Unfit | None:
        try:
            convert(row + 1)
        except Unfit as unfit:
            return unfit
        return None

    try:
        return convert(count)
    except Unfit as unfit:
        row = bisect.bisect_left(range(count), True, key=lambda row: failure_at(row) is not None)
        raise (failure_at(row) or unfit).in_row(column, first_row + row) from None
