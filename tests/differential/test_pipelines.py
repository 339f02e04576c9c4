"""Random pipelines arrive exactly, and work under each of the reader's options."""

import collections

import tensorflow as tf
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._tensorflow import stages
from tests import support
from tests.differential import checking, recipes, steps
from tests.differential.recipes import Case, Line

PIPELINES = 20


def classes_in(dataset):
    dataset = getattr(dataset, "_dataset", dataset)  # What an adapter of tf.compat.v1 holds.
    return {type(dataset).__name__}.union(*map(classes_in, dataset._inputs()))


class DifferentialTest(support.TestCase):
    def test_pipelines_show_no_difference(self):
        results = {number: checking.check(recipes.case(number)) for number in range(PIPELINES)}
        print(checking.report(results))
        outcomes = collections.Counter(result.outcome for result in results.values())
        self.assertEqual(outcomes["different"], 0, checking.report(results))
        self.assertGreater(min(outcomes["lazy"], outcomes["recorded"]), 2)

    @parameterized.parameters("seed", "epochs", "start", "even_shards", "shard", "skip", "path_map", "element_spec")
    def test_reader_that_ignores_an_option_is_found_out(self, option):
        load = ds.load_dataset
        recipe = [
            Line("image files", 3, "int32"),
            Line("leaf", 1, "example"),
            Line("unseeded reshuffle", 3, "int32", 1),
        ]
        case = Case(recipe, {}, shard=(0, 2), also_without_seed=False, epochs=range(2), start=1, even_shards=True)
        with absltest.mock.patch.object(ds, "load_dataset", lambda path, **given: load(path, **without(given, option))):
            self.assertIsNotNone(checking.check(case).difference)

    def test_steps_cover_every_stage_class_and_common_dtype(self):
        source, folder = Line("range", 2, "int32"), self.folder()
        built = [recipes.build([source, source._replace(step=step)], folder) for step in recipes.STEPS]
        missing = set(stages.READERS).difference(*map(classes_in, built))
        self.assertEqual(missing, set() if steps.NEWEST else {"_GlobalShuffleDataset"})
        dtypes = {getattr(spec, "dtype", None) for dataset in built for spec in tf.nest.flatten(dataset.element_spec)}
        self.assertContainsSubset({tf.int32, tf.uint8, tf.bool, tf.float16, tf.float32, tf.float64, tf.string}, dtypes)


def without(options, name):
    return {key: value for key, value in options.items() if key != name}


if __name__ == "__main__":
    absltest.main()
