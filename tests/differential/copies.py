"""Compares the copy of a random pipeline with the same pipeline built again, and then the sender with it."""

import contextlib
import dataclasses
import itertools
import pathlib
import warnings

import tensorflow as tf

import dataset_serialization as ds
from tests import support
from tests.differential import events, files, recipes
from tests.differential.events import ERROR, GUARD, MOST_PULLS, PASSES
from tests.differential.given import Trait
from tests.differential.recipes import STEPS

_WRONG_COUNT = "Input dataset was expected to contain"
_VARYING = Trait.EPOCHS | Trait.FRESH
_PASSES_TO_SEE_FREEZING = 12


@dataclasses.dataclass
class Trial:
    """One case on its way through the checks.

    Attributes:
        exceptions: the name of each rule by which less was compared than "everything is the same".
        record: the writer's option, which is "frozen" where the default was refused.
        grant: the reader's options that let the blob open its files.
        arrived: the first passes of a plain copy.
    """

    case: recipes.Case
    folder: pathlib.Path
    exceptions: set[str] = dataclasses.field(default_factory=set)
    record: str = "python"
    was_recorded: bool = False
    grant: dict = dataclasses.field(default_factory=dict)
    copy: tf.data.Dataset | None = None
    arrived: list = dataclasses.field(default_factory=list)

    @property
    def traits(self):
        return recipes.traits(self.case.recipe)

    @property
    def path(self):
        return self.folder / "blob.zip"

    def excepts(self, name, condition=True):
        """Returns the condition, and counts the exception if it holds."""
        if condition:
            self.exceptions.add(name)
        return bool(condition)

    @contextlib.contextmanager
    def removing_new_files(self):
        """A copy fills the same snapshots as the sender."""
        before = set(self.folder.rglob("*"))
        yield
        for path in sorted(set(self.folder.rglob("*")) - before, reverse=True):
            with contextlib.suppress(OSError):  # The thread of an unfinished snapshot may still be writing.
                path.rmdir() if path.is_dir() else path.unlink()


def check(trial):
    """Writes the blob and compares a plain copy. Returns whether there is a blob."""
    case, traits = trial.case, trial.traits
    sender = recipes.build(case.recipe, trial.folder)
    is_fresh = trial.excepts("unseeded, so the sender's values are not known", Trait.FRESH in traits) or trial.excepts(
        "has epochs and draws once, so no other build agrees", Trait.EPOCHS | Trait.UNSEEDED in traits
    )
    # A copy starts at the first epoch, so it shows a write that used one of the sender's. It cannot show a changed
    # cache or variable, which it would share, so another build is the reference for those.
    needs_reference = traits & (Trait.KEEPS | Trait.COUNTS) and not (is_fresh or Trait.UNSEEDED in traits)
    reference = recipes.build(case.recipe, trial.folder) if needs_reference else sender
    passes_before = 0 if traits & _VARYING else case.passes_before
    if trial.excepts(
        "no earlier pass, as an error can fill a cache", passes_before and Trait.FAILS | Trait.KEEPS in traits
    ):
        passes_before = 0
    earlier = events.passes(sender, passes_before)
    try:
        _write(trial, sender)
    except (tf.errors.OpError, ValueError, ds.SerializationError) as error:
        reason = _reason_to_refuse(error, trial, reference)
        assert reason, f"refused for no reason: {error!r:.400}"
        return not trial.excepts(f"not written: {reason}")

    copy = trial.copy = _load(trial)
    assert support.exact(copy.element_spec) == support.exact(sender.element_spec), "the element spec differs"
    count = _comparable_passes(trial)
    with trial.removing_new_files():
        trial.arrived = events.passes(copy, count or 1)
    if is_fresh:
        _check_is_live(trial, sender)
        _check_cardinality(trial, sender, trial.arrived[0])
    elif count:
        expected = _compare(trial, sender, reference)
        if reference is sender:  # Only a pass from before the write can show a change.
            assert expected[: len(earlier)] == earlier, "writing changed the sender"
        elif not _write_may_change_sender(trial):
            events.assert_same(events.one_pass(sender), expected[0], "the sender after the write")
    return True


def _write(trial, sender):
    def write(**options):
        options = {"max_recorded_elements": 2000, **trial.case.writer_options, **options}
        trial.record = options.get("record", "python")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ds.RecordedStageWarning)
            if trial.case.through_file:
                ds.save_dataset(sender, trial.path, **options)
            else:
                trial.path.write_bytes(ds.serialize_dataset(sender, **options))

    try:
        write()
    except ds.SerializationError as error:
        if 'record="frozen"' not in str(error):
            raise
        assert trial.traits & _VARYING and _may_be_recorded(trial), f"nothing would be frozen: {error}"
        trial.excepts('refused as it would freeze randomness, and written with record="frozen"')
        write(record="frozen")
    trial.was_recorded = bool(ds.inspect_dataset(trial.path).recorded)


def _may_be_recorded(trial):
    is_embedded = Trait.FILES in trial.traits and trial.case.writer_options.get("embed_files")
    return trial.record == "all" or trial.traits & (Trait.PYTHON | Trait.KEEPS) or is_embedded


def _load(trial):
    """Loads with the least that the pipeline needs: `read_from` for its folders."""

    def load(**grant):
        trial.grant = grant
        if trial.case.through_file:
            return ds.load_dataset(trial.path, **grant)
        return ds.deserialize_dataset(trial.path.read_bytes(), **grant)

    if Trait.FILES in trial.traits and not (trial.was_recorded or trial.case.writer_options.get("embed_files")):
        with contextlib.suppress(ds.NotAllowedError):
            ungranted = load(allow=["write_files"], read_from=trial.folder)
            # A computed path is stopped only as the pipeline runs.
            assert any(line.step == "computed paths" for line in trial.case.recipe), "read_from let another folder pass"
            if trial.case.recipe[-1].step == "computed paths":
                assert not events.before_errors(events.one_pass(ungranted)), "read_from let a computed path pass"
    try:
        return load(allow=["write_files"], read_from=[files.folder(), trial.folder])
    except ds.NotAllowedError as error:
        assert "ignore_errors" in str(error) and Trait.FILES in trial.traits, f"not allowed: {error}"
        trial.excepts('needs allow="read_files", as ignore_errors would hide a refused read')
        return load(allow=["write_files", "read_files"])


def _comparable_passes(trial):
    """Returns how many passes of the copy have to be those of the sender."""
    recipe = trial.case.recipe
    fixing = Trait.KEEPS if trial.record == "python" else Trait.KEEPS | Trait.PYTHON | Trait.FILES
    is_frozen = trial.was_recorded and Trait.EPOCHS in trial.traits
    is_frozen &= trial.record == "all" or bool(trial.traits & fixing)
    if is_frozen and trial.record != "all":
        reopened = [at for line in recipe if Trait.REOPENS in STEPS[line.step].traits for at in line.inputs]
        if any(Trait.EPOCHS in (traits := recipes.traits(recipe, at)) and traits & fixing for at in reopened):
            trial.excepts("no pass, as frozen values are repeated")
            return 0
    if trial.excepts("one pass, as the others are frozen", is_frozen):
        return 1
    runs_ahead = recipes.comes_before(recipe, Trait.EPOCHS, Trait.REOPENS) or Trait.COUNTS in trial.traits
    runs_ahead |= any(line.step in ("shuffle_and_repeat", "twins across a repeat") for line in recipe)
    if trial.excepts("one pass, as threads that run ahead use up epochs", runs_ahead):
        return 1
    return PASSES if trial.traits & (Trait.RANDOM | Trait.KEEPS | Trait.PYTHON) else 1


def _compare(trial, sender, reference):
    """Compares the passes that arrived with the reference's, and returns those."""
    expected = events.passes(reference, len(trial.arrived))
    is_in_doubt = trial.arrived != expected and trial.was_recorded and trial.record != "all"
    if is_in_doubt and trial.excepts("equals the sender whose shared cache it filled", _shares_a_cached_epoch(trial)):
        expected = events.passes(sender, len(trial.arrived))
    for number, (wanted, got) in enumerate(zip(expected, trial.arrived, strict=True)):
        if trial.excepts("nothing after a guard", GUARD in got):
            assert ERROR in got, "the recording was cut too short"
            events.assert_same(got[:-1], wanted[: len(got) - 1], f"pass {number} up to its guard")
            break  # The sender finished this pass, which may have filled a cache.
        events.assert_same(got, wanted, f"pass {number} of the copy")
    _check_cardinality(trial, sender, expected[0])
    return expected


def _shares_a_cached_epoch(trial):
    """Each reader of an empty cache takes its own epoch. After a write, the sender's cache is full, like the copy's."""
    recipe = trial.case.recipe

    def paths(position, to):
        ways = 2 if recipe[position].step.startswith("twins") else 1
        return (position == to) + ways * sum(paths(source, to) for source in recipe[position].inputs)

    caches = [at for at in recipes.used(recipe) if Trait.KEEPS in STEPS[recipe[at].step].traits]
    return any(Trait.EPOCHS in recipes.traits(recipe, at) and paths(len(recipe) - 1, at) > 1 for at in caches)


def _write_may_change_sender(trial):
    changes = trial.was_recorded and (Trait.COUNTS in trial.traits or Trait.EPOCHS | Trait.KEEPS in trial.traits)
    return trial.excepts("the recording filled the sender's cache, or counted in its variable", changes)


def _check_is_live(trial, sender):
    """If no two passes of the sender are the same, the copy's cannot all be, unless the writer was told to fix them."""
    if trial.record != "python" or Trait.KEEPS in trial.traits:
        return
    later = (events.one_pass(trial.copy) for _ in range(_PASSES_TO_SEE_FREEZING))
    if all(one == trial.arrived[0] for one in itertools.chain(trial.arrived[1:], later)) and trial.arrived[0]:
        seen = set()
        for _ in range(_PASSES_TO_SEE_FREEZING):
            if (one := repr(events.one_pass(sender))) in seen:
                return
            seen.add(one)
        raise AssertionError("the copy's randomness is frozen")


def _reason_to_refuse(error, trial, reference):
    message, traits = str(error), trial.traits
    if "a bad element" in message:
        return _may_be_recorded(trial) and Trait.FAILS in traits and "a recorded element fails"
    if _WRONG_COUNT in message:
        return _may_be_recorded(trial) and _fails_its_count(reference) and "it fails its own assert_cardinality"
    if "never ends" in message or "max_recorded_elements" in message:
        return _may_be_recorded(trial) and Trait.ENDLESS in traits and "the recording would be endless"
    return isinstance(error, ds.SerializationError) and Trait.OPAQUE in traits and "from_variant hides too much"


def _fails_its_count(dataset):
    """Whether `assert_cardinality` fails with no copy involved, as it does where TensorFlow miscounts."""
    try:
        list(itertools.islice(dataset, MOST_PULLS))
    except tf.errors.OpError as error:
        return _WRONG_COUNT in error.message
    return False


def _check_cardinality(trial, sender, one_pass):
    sent, received = int(sender.cardinality()), int(trial.copy.cardinality())
    if received == sent:
        return
    # TensorFlow calls a repeat endless when it cannot tell that the input is empty, and later stages count from that.
    is_miscounted = events.is_whole(one_pass) and len(one_pass) != sent
    assert sent == tf.data.UNKNOWN_CARDINALITY or trial.excepts("TensorFlow miscounts the sender", is_miscounted), (
        f"the cardinality is {received}, and was {sent}"
    )
    if ERROR not in one_pass:  # A recording knows the real count.
        assert len(one_pass) == (MOST_PULLS if received < 0 else min(received, MOST_PULLS)), "the cardinality is wrong"
