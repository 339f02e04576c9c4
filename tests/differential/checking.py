"""Takes one random case through every check, and adds up what became of many."""

import collections
import pathlib
import tempfile
import traceback
from typing import NamedTuple

from tests.differential import copies, events, reader_options, recipes
from tests.differential.given import Trait

_BUILDS_TO_SEE_A_RACE = 30


class Result(NamedTuple):
    """Attributes: outcome: what became of the pipeline, in a word. difference: None, or what was wrong."""

    outcome: str
    exceptions: frozenset[str] = frozenset()
    difference: str | None = None


def check(case):
    # The thread of an unfinished snapshot may still be writing when the folder is removed.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        trial, difference = copies.Trial(case, pathlib.Path(folder)), None
        try:
            if copies.check(trial):
                reader_options.check(trial)
        except AssertionError as error:
            if not ("elements for" in str(error) and trial.excepts("the sender races with itself", _races(trial))):
                difference = str(error)
        except Exception as error:
            places = [
                frame.name for frame in traceback.extract_tb(error.__traceback__) if "differential" in frame.filename
            ]
            difference = f"{type(error).__name__} in {places[-1]}: {str(error)[-400:]}"
    outcome = "refused" if trial.copy is None else "recorded" if trial.was_recorded else "lazy"
    return Result("different" if difference else outcome, frozenset(trial.exceptions), difference)


def _races(trial):
    """Stages that run ahead in threads can race for a shuffle's epochs or a cache's errors, with no copy involved."""
    if trial.traits & (Trait.UNSEEDED | Trait.FRESH) or not trial.traits & (Trait.EPOCHS | Trait.KEEPS):
        return False

    def passes():
        return events.passes(recipes.build(trial.case.recipe, trial.folder), len(trial.arrived))

    first = passes()
    return any(passes() != first for _ in range(_BUILDS_TO_SEE_A_RACE))


def shrunk(case):
    """Returns a case that still shows a difference, and from which no single stage can be left out."""
    for recipe in recipes.shorter(case.recipe):
        if check(smaller := case._replace(recipe=recipe)).difference:
            return shrunk(smaller)
    return case


def report(results):
    """Takes the results by the numbers of their cases, and returns the counts and the differences as text."""
    outcomes = collections.Counter(result.outcome for result in results.values())
    exceptions = collections.Counter(name for result in results.values() for name in result.exceptions)
    differences = {number: result.difference for number, result in results.items() if result.difference}
    return "\n".join(
        [
            f"{len(results)} pipelines: {', '.join(f'{count} {outcome}' for outcome, count in outcomes.most_common())}",
            "In how many of them each exception was made:",
            *(f"{count:6}  {name}" for name, count in exceptions.most_common()),
            f"{len(differences)} differences",
            *(f"{number:6}  {difference}" for number, difference in differences.items()),
        ]
    )
