"""Checks each of the reader's options on a blob whose plain copy has been compared with the sender.

A load with every option has to give its part of what a load with only the seed gives, and to resume in another. Most of
the time goes into starting a loaded dataset, so the options share loads.
"""

import collections
import functools
import tempfile
from collections.abc import Mapping

import tensorflow as tf

import dataset_serialization as ds
from dataset_serialization import _conversion
from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import ops, stage_table
from dataset_serialization._graph.runtime import restored
from tests import support
from tests.differential import events, files, recipes
from tests.differential.events import ERROR, MOST_PULLS
from tests.differential.given import Trait
from tests.differential.recipes import STEPS
from tests.differential.workloads import TWIN_KEYS
from tests.replay.support import batch_size

_GROUPING = stage_table.BATCHING | stage_table.GROUP_BY_WINDOW | stage_table.REBATCH
_MIXING = stage_table.SHUFFLING | stage_table.CHOOSE | stage_table.READING_RECORDS


def check(trial):
    if trial.case.writer_options.get("compression"):  # Only an uncompressed blob can be mapped.
        trial.path.write_bytes(b"".join(_conversion.converted(trial.path.read_bytes(), None)))
    if trial.case.also_without_seed or Trait.FRESH in trial.traits:
        _check_without_seed(trial)
    try:
        seeded = _load(trial, seed=trial.case.seed, mmap=not trial.case.maps_seeded)
    except (ds.SerializationError, ValueError) as error:
        may_be_twins = trial.traits & (Trait.SEEDED_OP | Trait.EPOCHS) and "agree" in str(error)
        assert may_be_twins and not isinstance(error, ds.CorruptDataError), f"seed= is refused: {error!r:.400}"
        trial.excepts("seed= is refused, as twin branches might not agree")
        return
    passes = trial.arrived  # With nothing to draw, a seed changes nothing.
    if trial.traits & (Trait.EPOCHS | Trait.FRESH) and trial.record != "all":
        with trial.removing_new_files():
            passes = events.passes(seeded)
    _check_seed(trial, seeded, passes)
    if trial.case.also_by_source:
        _check_by_source(trial, seeded, passes[0])
    epochs, passes = _joined(trial, passes)
    options = {"seed": trial.case.seed, "epochs": epochs, "mmap": trial.case.maps_seeded}
    load_part = functools.partial(_load_part, trial, **options)
    _check_sizes(trial, part := load_part(), seeded.repeat(len(epochs)) if epochs else seeded)
    _check_passes(trial, part, passes, "under a seed", load_part)


def _joined(trial, passes):
    """Returns the case's `epochs` if the passes show what they hold, and the passes that a load with them makes."""
    epochs = trial.case.epochs
    if epochs and trial.excepts("only epoch 0, as only one pass is known", epochs.stop > len(passes)):
        epochs = range(1)
    if not epochs or trial.excepts("no epochs, as a pass is long or fails", not all(map(events.is_whole, passes))):
        return None, passes
    return epochs, [[element for number in epochs for element in passes[number]][:MOST_PULLS]] * len(passes)


def _check_by_source(trial, seeded, whole):
    """Two workers together have to give the elements of a whole pass, if they neither group nor draw on their own."""
    shares = [_load(trial, seed=trial.case.seed, shard=(index, 2), shard_by="source") for index in range(2)]
    for share in shares:
        assert (share.element_spec, batch_size(share)) == (seeded.element_spec, batch_size(seeded)), "a share's spec"
    with trial.removing_new_files():
        passes = list(map(events.one_pass, shares))
    if trial.excepts("shares of a pass that is long or fails are only read", not events.is_whole(whole)):
        return
    assert not any(ERROR in each for each in passes), "a share fails"
    for share, each in zip(shares, passes, strict=True):
        assert share.cardinality() < 0 or share.cardinality() == len(each), "a share has a wrong cardinality"
    op_names = restored.pipeline_of(trial.copy).op_names()
    may_regroup = op_names & _GROUPING and op_names & _MIXING
    if trial.excepts("shares that may group on their own are only read", bool(may_regroup)):
        return
    together = [*passes[0], *passes[1]]
    draws = any(op in ops.MUTATIONS or randomness.is_random(op) for op in op_names - stage_table.KINDS.keys())
    # The first elements of a captured reshuffle are a new random sample each time that they are read.
    recipe = trial.case.recipe
    captured = [recipe[at].inputs[1] for at in recipes.used(recipe) if Trait.CAPTURES in STEPS[recipe[at].step].traits]
    draws |= any(recipes.traits(recipe, at) & (Trait.EPOCHS | Trait.FRESH) for at in captured)
    if trial.excepts("shares with random values are only counted", draws):
        assert len(together) == len(whole), f"the shares have {len(together)} elements for {len(whole)}"
    else:
        events.assert_same(sorted(together, key=repr), sorted(whole, key=repr), "the shares together")


def _load(trial, **options):
    return ds.load_dataset(trial.path, **(trial.grant | options))


def _load_part(trial, **options):
    """Loads a shard from another folder into other containers. The sender's folder is not granted."""
    grant = {"read_from": trial.folder} if "read_from" in trial.grant else {}
    moved, spec = {files.folder(): files.moved_folder()}, _in_other_containers(trial.copy.element_spec)
    options |= {name: getattr(trial.case, name) for name in ("start", "even_shards", "shard", "skip")}
    part = _load(trial, path_map=moved, element_spec=spec, **grant, **options)
    assert support.exact(part.element_spec) == support.exact(spec), "element_spec= is not the spec of the copy"
    return part


def _in_other_containers(spec):
    if isinstance(spec, Mapping):
        return collections.OrderedDict((key, _in_other_containers(spec[key])) for key in reversed(list(spec)))
    return tuple(map(_in_other_containers, spec)) if type(spec) is tuple else spec


def _in_containers_of(spec, element):
    if isinstance(spec, Mapping):
        return type(spec)((key, _in_containers_of(spec[key], element[key])) for key in spec)
    return tuple(map(_in_containers_of, spec, element)) if type(spec) is tuple else element


def _check_without_seed(trial):
    try:
        part = _load_part(trial, mmap=True)
    except ValueError as error:
        assert "seed" in str(error) and Trait.FRESH in trial.traits, f"shard= is refused: {error!r:.400}"
        trial.excepts("shard= needs a seed")
        return
    _check_sizes(trial, part, trial.copy)
    if Trait.FRESH in trial.traits and trial.record != "all":
        trial.excepts("without a seed, only the size of a shard is compared")
        is_whole = trial.case.shard[1] == 1 and not (trial.case.skip or trial.case.start)
        is_fixed = trial.was_recorded or is_whole or Trait.FRESH_ORDER not in trial.traits
        assert is_fixed, "shard= takes an unseeded reshuffle with no seed"
        return
    # A later pass would depend on how far the threads of this one have run ahead.
    _check_passes(trial, part, trial.arrived[:1], "with no seed")


def _check_seed(trial, seeded, passes):
    copy, is_mapped = trial.copy, not trial.case.maps_seeded
    assert seeded.element_spec == copy.element_spec, "seed= changes the element spec"
    assert seeded.cardinality() == copy.cardinality(), "seed= changes the cardinality"
    assert batch_size(seeded) == batch_size(copy), "seed= changes the batch size"
    if seeded.options() != copy.options():
        assert trial.traits & (Trait.EPOCHS | Trait.FRESH) or is_mapped, "seed= changes the options"
        trial.excepts("other options, for a stage that runs in sequence or a mapped one")
    if Trait.FAILS not in trial.traits and ERROR not in trial.arrived[0]:
        assert not any(ERROR in one_pass for one_pass in passes), "seed= makes an element fail"
    sent, received = list(_twins_in(trial.arrived)), list(_twins_in(passes))
    if sent and not trial.excepts("twins differ with no seed too", any(one != other for one, other in sent)):
        assert all(one == other for one, other in received), "seed= pulls twin branches apart"


def _twins_in(value):
    """Yields each pair of values that have to be equal, from what `support.exact` returned."""
    is_dict = isinstance(value, list) and all(type(item) is tuple and len(item) == 2 for item in value)
    if is_dict and [key for key, _ in value] == list(map(repr, TWIN_KEYS)):
        yield value[0][1], value[1][1]
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _twins_in(item)


def _check_sizes(trial, part, whole):
    (index, count), skip = trial.case.shard, trial.case.skip
    rest = whole.skip(trial.case.start)
    if trial.case.even_shards and rest.cardinality() > 0:
        rest = rest.take(rest.cardinality() // count * count)
    assert part.cardinality() == rest.shard(count, index).skip(skip).cardinality(), "a shard has another cardinality"
    assert batch_size(part) == batch_size(whole), "a shard has another batch size"


def _check_passes(trial, part, passes, what, load_again=None):
    """Compares a shard with the same positions of the passes over the whole.

    With `load_again`, the first pass writes a checkpoint on its way, from which another load has to go on alike.
    """
    (index, count), skip = trial.case.shard, trial.case.skip
    for number, one_pass in enumerate(passes):
        rest = events.before_errors(one_pass)[trial.case.start :]
        wanted = rest[index::count][: len(rest) // count if trial.case.even_shards else None][skip:]
        # The error may be in an element that is left out.
        fails = trial.excepts("a shard only up to the first error", events.before_errors(one_pass) != one_pass)
        if fails and not wanted:
            return
        most = MOST_PULLS if events.is_whole(one_pass) else len(wanted)
        position = _checkpoint_position(trial, wanted)
        with trial.removing_new_files(), tempfile.TemporaryDirectory() as folder:
            iterator = iter(part)
            got = _pulled(trial, iterator, position)
            path = f"{folder}/position"
            is_saved = load_again and number == 0 and _succeeds(trial, tf.train.Checkpoint(it=iterator).write, path)
            got += _pulled(trial, iterator, most - position)
            events.assert_same(got, wanted, f"pass {number} of a shard {what}")
            iterator = iter(load_again()) if is_saved else None
            # Reading first saves the new iterator, which may reach a stage that the finished one had left behind.
            if is_saved and _succeeds(trial, tf.train.Checkpoint(it=iterator).read, path):
                rest = _pulled(trial, iterator, most - position)
                events.assert_same(rest, wanted[position:], f"the pass from a checkpoint after {position}")
            del iterator
        if fails:
            return


def _pulled(trial, iterator, most):
    return events.pulled(iterator, most, lambda element: _in_containers_of(trial.copy.element_spec, element))


def _checkpoint_position(trial, wanted):
    position, start = min(trial.case.resumes_at, len(wanted)), "a checkpoint only at the start, as TensorFlow"
    if trial.excepts(f"{start} hangs on a mixture's", position and Trait.MIXES in trial.traits):
        return 0
    is_csv = not trial.was_recorded and any(line.step == "csv" for line in trial.case.recipe)
    return 0 if trial.excepts(f"{start} restores a CsvDataset wrongly", position and is_csv) else position


def _succeeds(trial, write_or_read, path):
    """Writes or reads a checkpoint. Returns False if TensorFlow has a reason to refuse."""
    try:
        write_or_read(path)
    except tf.errors.OpError as error:
        reason = _reason_for_no_checkpoint(error, trial)
        assert reason, f"no checkpoint: {error.message[-300:]}"
        trial.excepts(f"no checkpoint, as {reason}")
        return False
    return True


def _reason_for_no_checkpoint(error, trial):
    if "is stateful" in error.message and trial.traits & (Trait.RESOURCES | Trait.COUNTS):
        return "TensorFlow refuses a function with a table or a variable"
    if "IteratorGetNextSync is stateful" in error.message and trial.case.epochs:
        return "epochs that need iterators of their own"
    if "Random" in error.message and "is stateful" in error.message and Trait.SEEDED_OP in trial.traits:
        return "a seeded op keeps the sender's values"
    return None
