"""Each of the reader's passes changes a pipeline that needs it, and leaves alone one that does not."""

import re
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._graph.ir import passes
from dataset_serialization._graph.read import replay
from tests import support
from tests.replay.support import D, load, noisy

SEED, SHARD, SOURCE = {"seed": 1}, {"shard": (0, 2)}, {"shard": (0, 2), "shard_by": "source"}


def decode(number):
    return tf.strings.strip(tf.strings.as_string(number))


def racing():
    return D.range(9).map(decode, 2, deterministic=False)


def tuned():
    options = tf.data.Options()
    options.threading.private_threadpool_size = 2
    return D.range(9).with_options(options)


def mixture():
    return D.sample_from_datasets([D.range(3), D.range(4)], seed=1)


# For each pass: the options, a pipeline that it changes, what that then looks like, and one that it leaves alone.
CASES = {
    "cut_at_source": (SOURCE, lambda: D.range(9).shuffle(9), "range shard shuffle", None),
    "seed": (SEED, lambda: D.range(9).map(noisy), "range .* zip map", lambda: D.range(9).map(decode)),
    "fix_order": (SEED, racing, "range map", lambda: D.range(9).map(decode)),
    "join_epochs": ({"epochs": 2}, lambda: D.range(9), "range repeat", None),
    "fuse_repeats": (
        SHARD,
        lambda: D.range(9).shuffle(9, seed=1).repeat(2).repeat(2),
        "range shuffle_and_repeat repeat",
        lambda: D.range(9).shuffle(9, seed=1).repeat(2),
    ),
    "defer_maps": (
        SHARD | SEED,
        lambda: D.range(9).interleave(lambda part: D.range(part).map(decode)).shuffle(9),
        "range interleave shuffle map",
        lambda: D.range(9).map(decode).ignore_errors().shuffle(9),
    ),
    "move_cuts": (
        SOURCE,
        lambda: D.range(9).map(decode).take(5),
        "range shard map take",
        lambda: D.range(9).unique(),
    ),
    "even_out": (SHARD | {"even_shards": True}, lambda: D.range(9), "range take", None),
    "select": (SHARD, lambda: D.range(9).map(decode), "range shard map", None),
    "declare_mixtures": (SHARD, mixture, ".* choose_from_datasets map shard", lambda: D.range(9)),
    "parallelize_maps": (SEED, lambda: D.range(9).map(noisy).repeat(2), ".* map .*", lambda: D.range(9).map(noisy)),
    "restore_batch_size": (
        SEED,
        lambda: D.range(8).shuffle(8).batch(2).repeat(2),
        ".* unbatch batch .*",
        lambda: D.range(8).shuffle(8).batch(2),
    ),
    "restore_options": (
        SEED,
        lambda: tuned().shuffle(9).repeat(2),
        ".* with_options",
        lambda: tuned().shuffle(9),
    ),
}


def described(pipeline):
    return str(pipeline), [node.attr("deterministic").s for node in pipeline.nodes() if node.is_stage]


def around(name, dataset, options):
    """Returns the pipeline before and after one pass, as it prints."""
    seen = {}
    with mock.patch.object(passes, "observers", [*passes.observers, lambda done, p: seen.update({done: described(p)})]):
        blob = support.write(dataset)
        seen.clear()
        load(blob, **options)
    names = list(seen)
    return seen[names[names.index(name) - 1]], seen[name]


class PassesTest(support.TestCase):
    def test_every_pass_has_a_case(self):
        """The first changes nothing. It refuses, as `test_selection.py` checks."""
        self.assertEqual([each.__name__.lstrip("_") for each in replay.PASSES], ["check_order", *CASES])

    @parameterized.named_parameters((name, name, *case) for name, case in CASES.items())
    def test_fires(self, name, options, build, stages, _):
        before, after = around(name, build(), options)
        self.assertNotEqual(before, after)
        self.assertRegex(" ".join(re.findall(r"= ([a-z][a-z_ ]*)\(", after[0])), f"^{stages}$")

    @parameterized.named_parameters((name, name, *case) for name, case in CASES.items())
    def test_leaves_alone(self, name, options, build, _, other):
        """A pass with no other pipeline applies to all, and has to stay idle without its option."""
        self.assertEqual(*(around(name, other(), options) if other else around(name, build(), SEED)))


class WalkThroughTest(support.TestCase):
    def test_architecture_page_shows_what_the_passes_do(self):
        shown = {}

        def note(name, pipeline):
            text = re.sub(r"-?\d{12,}", "…", str(pipeline))  # Seeds and salts.
            shown.setdefault(text, name)

        def decode_and_augment(number):
            return tf.strings.length(decode(number)) + tf.random.uniform([], 0, 9, tf.int32)

        numbers = support.generated(range(8))
        with mock.patch.object(passes, "observers", [note]):
            load(numbers.map(decode_and_augment).shuffle(8).batch(2), seed=7, shard=(1, 2))
        walk = "\n\n".join(f"after {name}:\n{text}" for text, name in shown.items())
        self.assertIn(walk, (support.ROOT / "docs/architecture.md").read_text())


class SavedWorkTest(support.TestCase):
    """A file that is missing raises an error if it is read, which shows what was computed."""

    def paths(self, present, count=12):
        folder = self.folder()
        for number in present:
            (folder / str(number)).write_text(str(number))
        return D.from_tensor_slices([str(folder / str(number)) for number in range(count)]), folder

    @parameterized.parameters(
        lambda paths, read: paths.map(read).shuffle(12, seed=1).batch(2),
        lambda paths, read: paths.map(read).batch(2).shuffle(6, seed=1),
        lambda paths, read: paths.batch(4).interleave(lambda part: D.from_tensor_slices(part).map(read), 2, 1, 2),
        lambda paths, read: paths.filter(lambda path: path != "").map(read).map(lambda x: (x, noisy(0))[0]).batch(5),
        lambda paths, read: D.zip((paths.map(read), paths.map(read))).shuffle(4).map(lambda one, _: one),
    )
    def test_only_what_is_wanted_is_read(self, stages):
        options = {"seed": 1, "epochs": 2, "start": 1, "shard": (1, 3), "even_shards": True}
        paths, folder = self.paths(range(12))
        blob = ds.serialize_dataset(stages(paths, tf.io.read_file))
        wanted = support.values(ds.deserialize_dataset(blob, read_from=folder, **options))
        unwanted = set(range(12)) - {int(text) for element in wanted for text in np.ravel(element)}
        self.assertNotEmpty(unwanted)
        copy = ds.deserialize_dataset(blob, read_from=folder, **options)
        for number in unwanted:
            (folder / str(number)).unlink()
        self.assertEqual(support.values(copy), wanted)


if __name__ == "__main__":
    absltest.main()
