"""Compares the copy of a random pipeline with the same pipeline built again, and then the sender with it."""

import contextlib
import itertools
import pathlib
import tempfile
import warnings

import hypothesis
import tensorflow as tf

import dataset_serialization as ds
from tests import support
from tests.differential import recipes
from tests.differential.steps import STEPS, Trait

PASSES = 3
MOST_PULLS = 40
BUILDS_TO_SEE_A_RACE = 30
ERROR, GUARD = "an error", "the end of a recording"
WRONG_COUNT = "Input dataset was expected to contain"
EVERYTHING = ("read_files", "write_files")


def one_pass(dataset):
    """Returns the elements, with a mark in the place of each error."""
    try:
        events, iterator = [], iter(dataset)
    except tf.errors.OpError:
        return [ERROR]
    while len(events) < MOST_PULLS and events.count(ERROR) < 3 and GUARD not in events:
        try:
            events.append(support.plain(next(iterator)))
        except StopIteration:
            break
        except tf.errors.OpError as error:
            events.append(GUARD if "than the writer recorded" in error.message else ERROR)
    return events


def passes(dataset, count=PASSES):
    return [one_pass(dataset) for _ in range(count)]


def _freezes(recipe, position):
    """Whether a recording fixes values of this line that would differ from pass to pass."""
    lines = recipes.used(recipe, position)
    fixing = [at for at in lines if STEPS[recipe[at].step].traits & (Trait.PYTHON | Trait.KEEPS | Trait.OPAQUE)]
    return bool(fixing) and Trait.EPOCHS in recipes.traits(recipe, position)


def _reopens(recipe, condition):
    lines = [recipe[at] for at in recipes.used(recipe)]
    return any(condition(at) for line in lines if Trait.REOPENS in STEPS[line.step].traits for at in line.inputs)


def _shares_a_cached_epoch(recipe):
    """Each reader of an empty cache takes its own epoch. After a write, the sender's cache is full, like the copy's."""

    def paths(position, to):
        return (position == to) + sum(paths(source, to) for source in recipe[position].inputs)

    caches = [at for at in recipes.used(recipe) if Trait.KEEPS in STEPS[recipe[at].step].traits]
    return any(Trait.EPOCHS in recipes.traits(recipe, at) and paths(len(recipe) - 1, at) > 1 for at in caches)


def check(recipe, options, through_file=False, passes_before=0):
    """Returns what became of the pipeline, in a word."""
    # The thread of an unfinished snapshot may still be writing when the folder is removed.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            return _check(recipe, options, pathlib.Path(folder), through_file, passes_before)
        except AssertionError as error:
            hypothesis.assume(not _races(recipe, folder))
            # Hypothesis shows no example for a failure that it cannot repeat.
            error.add_note(f"check{(recipe, options, through_file, passes_before)!r}")
            raise


def _races(recipe, folder):
    """Stages that run ahead in threads can race for a shuffle's epochs or a cache's errors, with no copy involved."""
    if Trait.UNSEEDED in recipes.traits(recipe):
        return False
    first = passes(recipes.build(recipe, folder))
    return any(passes(recipes.build(recipe, folder)) != first for _ in range(BUILDS_TO_SEE_A_RACE))


def _check(recipe, options, folder, through_file, passes_before):
    traits = recipes.traits(recipe)
    has_epochs = Trait.EPOCHS in traits
    hypothesis.assume(not (has_epochs and Trait.UNSEEDED in traits))  # There would be nothing to compare with.
    sender = recipes.build(recipe, folder)
    reference = sender if Trait.UNSEEDED in traits else recipes.build(recipe, folder)
    forgets_errors = Trait.FAILS | Trait.KEEPS in traits  # A pass that goes on after an error fills a cache.
    earlier = passes(sender, 0 if has_epochs or forgets_errors else passes_before)
    try:
        copy, was_recorded = _copy(sender, options, folder / "blob.zip" if through_file else None)
    except (tf.errors.OpError, ValueError, ds.SerializationError) as error:
        assert _may_refuse(error, traits, options, reference), f"refused for no reason: {error!r}"
        return "refused"

    is_frozen = was_recorded and has_epochs
    if is_frozen and options.get("record") != "all" and _reopens(recipe, lambda at: _freezes(recipe, at)):
        return "frozen"  # As the warning says: each pass over the recording is its first.
    # How many epochs a pass uses up depends on how far its threads ran ahead.
    count = 1 if is_frozen or _reopens(recipe, lambda at: Trait.EPOCHS in recipes.traits(recipe, at)) else PASSES
    expected = passes(reference, count)
    with _removing_new_files(folder):  # The copy fills the same snapshots and cache files as the sender.
        arrived = passes(copy, count)
    if arrived != expected and was_recorded and options.get("record") != "all" and _shares_a_cached_epoch(recipe):
        expected = passes(sender, count)
    for events, received in zip(expected, arrived, strict=True):
        if GUARD in received:
            assert ERROR in received, "the recording was cut too short"
            assert received[:-1] == events[: len(received) - 1]
            break  # The sender finished this pass, which may have filled a cache.
        assert received == events
    assert support.plain(copy.element_spec) == support.plain(sender.element_spec)
    _check_cardinality(int(sender.cardinality()), int(copy.cardinality()), expected[0])
    if reference is sender:  # Only a pass from before the write can show a change.
        assert expected[: len(earlier)] == earlier, "writing changed the sender"
    elif not is_frozen:
        assert passes(sender, count) == expected, "writing changed the sender"
    return "recorded" if was_recorded else "lazy"


@contextlib.contextmanager
def _removing_new_files(folder):
    before = set(folder.rglob("*"))
    yield
    for path in sorted(set(folder.rglob("*")) - before, reverse=True):
        path.rmdir() if path.is_dir() else path.unlink()


def _copy(sender, options, path):
    options = {"max_recorded_elements": 2000, **options}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ds.RecordedStageWarning)
        blob = ds.save_dataset(sender, path, **options) if path else ds.serialize_dataset(sender, **options)
    copy = ds.load_dataset(path, allow=EVERYTHING) if path else ds.deserialize_dataset(blob, allow=EVERYTHING)
    return copy, bool(ds.inspect_dataset(path or blob).recorded)


def _may_refuse(error, traits, options, reference):
    records = options.get("record") == "all" or traits & (Trait.PYTHON | Trait.KEEPS)
    if "a bad element" in str(error):
        return records and Trait.FAILS in traits
    if WRONG_COUNT in str(error):
        return records and _fails_its_count(reference)
    if "never ends" in str(error) or "max_recorded_elements" in str(error):
        return records and Trait.ENDLESS in traits
    return isinstance(error, ds.SerializationError) and Trait.OPAQUE in traits


def _fails_its_count(dataset):
    """Whether `assert_cardinality` fails with no copy involved, as it does where TensorFlow miscounts."""
    try:
        list(itertools.islice(dataset, MOST_PULLS))
    except tf.errors.OpError as error:
        return WRONG_COUNT in error.message
    return False


def _check_cardinality(sent, received, events):
    # TensorFlow calls a repeat endless when it cannot tell that the input is empty, and later stages count from that.
    is_miscounted = ERROR not in events and len(events) < MOST_PULLS and len(events) != sent
    if sent != tf.data.UNKNOWN_CARDINALITY and not is_miscounted:
        assert received == sent
    elif received != sent and ERROR not in events:  # A recording knows the real count.
        assert len(events) == (MOST_PULLS if received < 0 else min(received, MOST_PULLS))
