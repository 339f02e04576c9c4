"""Awkward pipelines. Each takes an empty folder, and gives the same two first passes wherever it is restored."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import gzip
import pathlib
import sqlite3

import attrs
import numpy as np
import tensorflow as tf

from tests.support import INT, D, generated, opaque

LAZY, RECORDED, EMBEDDED = {}, {}, {}
Point = collections.namedtuple("Point", ["y", "x"])


class Colour(enum.IntEnum):
    RED = 2
    BLUE = 1


@attrs.define
class Pixel:
    shade: object
    alpha: object


@dataclasses.dataclass
class Labelled:
    split: str
    value: object
    label: object

    def __tf_flatten__(self):
        return (self.split,), (self.label, self.value)

    @classmethod
    def __tf_unflatten__(cls, metadata, components):
        return cls(metadata[0], components[1], components[0])


class Weighted(tf.experimental.BatchableExtensionType):
    __name__ = "tests.Weighted"
    words: tf.RaggedTensor
    weight: tf.Tensor
    unit: str = "gram"


def _into(table):
    return lambda build: table.setdefault(build.__name__, build)


lazy, recorded, embedded = map(_into, (LAZY, RECORDED, EMBEDDED))


def static_table(keys, values, **options):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), -1, **options)


def diagonal(i):
    return tf.SparseTensor([[0, 0], [1, 1]], tf.stack([i, -i]), [2, 2])


@lazy
def scalars(_):
    return D.range(5).map(lambda x: x * 3)


@lazy
def tuples_in_an_ordered_dict(_):
    return D.range(3).map(lambda x: collections.OrderedDict(z=(x,), m=Point(x, x + 1), a=(x * 2, (x * 3, ()))))


@lazy
def unusual_keys(_):
    return D.range(2).map(
        lambda x: ({(2, "b"): x, (1, "c"): -x}, {b"\xff": x}, {1.5: x, -1: None}, {Colour.RED: x, Colour.BLUE: -x})
    )


@lazy
def keys_of_every_type(_):
    keys = [1j, datetime.date(2020, 2, 29), datetime.datetime(2020, 1, 1, 12), decimal.Decimal("0.10"), True, None]
    keys += [fractions.Fraction(1, 3), pathlib.Path("a/b"), frozenset([1]), tf.int32]
    return D.range(2).map(lambda x: tuple({key: x} for key in keys))


@lazy
def default_dict(_):
    return D.range(2).map(lambda x: collections.defaultdict(list, b=x, a=-x))


@lazy
def attrs_and_dataclass(_):
    return D.range(3).map(lambda x: Labelled("test", Pixel(x, x + 1), x > 0))


@lazy
def batched_extension_type(_):
    return D.range(4).map(lambda x: Weighted(tf.RaggedTensor.from_row_lengths(tf.range(x), [x]), x)).batch(2)


@lazy
def tensor_array(_):
    return D.range(1, 4).map(lambda x: tf.TensorArray(tf.int64, size=0, dynamic_size=True).unstack(tf.range(x)))


@lazy
def optional_structure(_):
    return D.range(3).map(lambda x: tf.experimental.Optional.from_value({"b": x, "a": diagonal(x)}))


@lazy
def many_ragged_rows(_):
    lengths = np.arange(2500) % 4
    return D.from_tensor_slices(tf.RaggedTensor.from_row_lengths(np.arange(lengths.sum()), lengths)).skip(2400)


@lazy
def large_tensors_of_every_kind(_):
    numbers = np.arange(40_000).reshape(4, -1) % 7
    names = ["bool", "uint8", "int8", "int16", "uint32", "uint64", "float16", "bfloat16", "float64", "complex64"]
    columns = {name: tf.cast(np.tile(numbers, 2), name) for name in names}
    return D.from_tensor_slices({**columns, "text": tf.strings.as_string(numbers)})


@lazy
def slices_of_datasets(_):
    return D.from_tensor_slices([D.range(2), D.range(5, 8).map(lambda x: x * 2)]).flat_map(lambda inner: inner)


@lazy
def captured_dataset(_):
    words = static_table(["a"], [7])
    inner = D.from_tensor_slices(["a", "b"]).map(words.lookup).cache()
    return D.range(2).flat_map(lambda _: inner)


@lazy
def sliding_windows(_):
    return D.range(8).window(3, shift=2, drop_remainder=True).flat_map(lambda window: window.batch(3))


@lazy
def enumerated_and_sharded(_):
    return D.range(10, 20).enumerate(start=5).shard(3, 1)


@lazy
def padded_batches_of_dicts(_):
    rows = D.range(1, 6).map(lambda n: {"ids": tf.range(n), "text": tf.fill([n], "w")})
    return rows.padded_batch(2, padding_values={"ids": tf.constant(-1, tf.int64), "text": "<pad>"})


@lazy
def seeded_reshuffle_in_two_branches(_):
    rows = D.range(12).shuffle(12, seed=5)
    return rows.concatenate(rows)


@lazy
def unseeded_split(_):
    rows = D.range(100).shuffle(100, reshuffle_each_iteration=False)
    return rows.take(80).concatenate(rows.skip(80))


@lazy
def unseeded_split_behind_from_variant(folder):
    return opaque(unseeded_split(folder))


@lazy
def fixed_shuffle_after_seeded_reshuffle(_):
    return D.range(20).shuffle(20, seed=1).shuffle(20, reshuffle_each_iteration=False)


@lazy
def unseeded_random_numbers(_):
    numbers = D.random().map(lambda x: x % 1000)
    return D.zip((numbers, D.random(seed=4), numbers.skip(1)))


@lazy
def unseeded_sample_of_seeded_reshuffles(_):
    parts = [D.range(start, start + 20).shuffle(20, seed=start + 1) for start in (0, 100)]
    return D.sample_from_datasets([*parts, D.random().take(5)]).batch(4)


@lazy
def rejection_resampling(_):
    classes = D.range(60).map(lambda x: tf.cast(x % 5 == 0, tf.int32))
    return classes.rejection_resample(lambda c: c, [0.5, 0.5], initial_dist=[0.8, 0.2], seed=2)


@lazy
def stateless_augmentation(_):
    seeds = D.random(seed=1, rerandomize_each_iteration=True).batch(2)
    images = D.from_tensor_slices(np.arange(48.0).reshape(3, 4, 4, 1))
    return D.zip((images, seeds)).map(lambda image, seed: tf.image.stateless_random_brightness(image, 0.5, seed))


@lazy
def generator_object_in_two_stages(_):
    source = tf.random.Generator.from_seed(3)
    first = D.range(3).map(lambda _: source.normal([]))
    return first.concatenate(D.range(3).map(lambda _: source.uniform([])))


@lazy
def counter_variable_in_two_stages(_):
    count, other = tf.Variable(0), tf.Variable(0)
    return (
        D.range(3).map(lambda _: count.assign_add(1)).concatenate(D.range(2).map(lambda _: count + other.assign_sub(5)))
    )


@lazy
def anonymous_tables(_):
    fixed = static_table(["a", "b"], [1, 2], experimental_is_anonymous=True)
    vectors = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, [0.0, 0.0], experimental_is_anonymous=True)
    vectors.insert(["b"], [[1.0, 2.0]])
    return D.from_tensor_slices(["b", "c"]).map(lambda key: (fixed.lookup(key), vectors.lookup(key)))


@lazy
def dense_tables(_):
    words = tf.lookup.experimental.DenseHashTable(tf.string, tf.float32, [0.0, 0.5], "<empty>", "<deleted>")
    words.insert(["a", "b", ""], [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    words.remove(tf.constant(["b"]))
    pairs = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, -1, [0, 0], [-1, -1])
    pairs.insert(tf.constant([[1, 2]], tf.int64), tf.constant([12], tf.int64))
    keys = D.from_tensor_slices((["a", "b", ""], np.array([[1, 2], [2, 1], [3, 3]])))
    return keys.batch(3).map(lambda word, pair: (words.lookup(word), pairs.lookup(pair)))


@lazy
def table_from_a_dataset_behind_from_variant(_):
    pairs = D.zip((D.range(3), D.range(3).map(tf.strings.as_string)))
    table = tf.data.experimental.table_from_dataset(pairs, default_value="?", key_dtype=tf.int64)
    return opaque(D.range(4).map(table.lookup))


@lazy
def keras_preprocessing(_):
    lookup = tf.keras.layers.StringLookup(vocabulary=["cat", "dog"], output_mode="one_hot")
    dense = tf.keras.layers.Dense(2, kernel_initializer=tf.keras.initializers.Constant(0.5))
    dense.build((None, 3))
    return D.from_tensor_slices(["dog", "eel"]).batch(2).map(lambda words: dense(tf.cast(lookup(words), tf.float32)))


@lazy
def nested_functions_and_loops(_):
    @tf.function
    def digits(x):
        return tf.while_loop(lambda x, n: x > 0, lambda x, n: (x // 10, n + 1), (x, 0))[1]

    return D.range(0, 2000, 333).map(lambda x: tf.switch_case(digits(x) % 2, [lambda: x, lambda: -x]))


@lazy
def reduce_inside_a_map(_):
    return D.range(5).map(lambda n: D.range(n).reduce(tf.constant(0, tf.int64), tf.add))


@lazy
def strict_state_policy(_):
    options = tf.data.Options()
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.FAIL
    options.threading.max_intra_op_parallelism = 1
    return opaque(D.range(3).map(lambda x: x + tf.random.uniform([], 0, 1, tf.int64)).with_options(options))


@lazy
def prefetched_to_a_device(_):
    return D.range(4).apply(tf.data.experimental.prefetch_to_device("/cpu:0"))


@lazy
def ignored_errors(_):
    return D.from_tensor_slices(["1", "x", "3"]).map(tf.strings.to_number).ignore_errors(log_warning=True)


@lazy
def parsed_examples(_):
    feature = {"n": tf.train.Feature(int64_list=tf.train.Int64List(value=[1, 2]))}
    records = D.from_tensors(tf.train.Example(features=tf.train.Features(feature=feature)).SerializeToString())
    return records.batch(1).apply(tf.data.experimental.parse_example_dataset({"n": tf.io.VarLenFeature(tf.int64)}))


@recorded
def generator_of_varying_shapes(_):
    items = [(np.ones((n, 2), "f"), [b"w"] * n, np.zeros([2] * n, "i")) for n in (2, 0, 3)]
    spec = tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.string), tf.TensorSpec(None, tf.int32)
    return generated(items, spec).map(lambda a, b, c: (a * 2, b, c))


@recorded
def generator_of_composites(_):
    items = [{"r": tf.ragged.constant([[1] * n, [2]]), "s": diagonal(tf.constant(n))} for n in range(3)]
    return generated(items, {"r": tf.RaggedTensorSpec([2, None], tf.int32), "s": tf.SparseTensorSpec([2, 2], tf.int32)})


@recorded
def generator_of_nothing(_):
    return generated(
        [], (tf.TensorSpec([None, 3]), tf.TensorSpec(None, tf.string), tf.RaggedTensorSpec([2, None]))
    ).batch(2)


@recorded
def generator_with_arguments_in_an_interleave(_):
    return D.range(1, 4).interleave(lambda n: D.from_generator(range, args=[n], output_signature=INT), cycle_length=2)


@recorded
def generator_then_padded_batch(_):
    return generated([[1], [2, 3], []], tf.TensorSpec([None], tf.int32)).padded_batch(2).repeat()


@recorded
def generator_and_fixed_shuffle_behind_from_variant(_):
    return opaque(generated(range(5)).shuffle(5, reshuffle_each_iteration=False).repeat())


@recorded
def python_that_makes_episodes(_):
    def episode(i):
        steps = D.range(i).map(lambda t: {"seen": tf.py_function(tf.range, [t], tf.int64), "next": D.range(t)})
        return Point(steps, tf.experimental.Optional.from_value(i))

    return D.range(4).map(episode)


@recorded
def python_in_one_branch_of_a_fixed_shuffle(_):
    rows = D.range(20).shuffle(20, reshuffle_each_iteration=False)
    return D.zip((rows.map(lambda x: tf.numpy_function(np.negative, [x], tf.int64, stateful=False)), rows))


@recorded
def python_with_options(_):
    options = tf.data.Options()
    options.threading.private_threadpool_size = 2
    return (
        D.range(4)
        .with_options(options)
        .map(lambda x: tf.py_function(lambda x: tf.cast(x, tf.bfloat16), [x], tf.bfloat16))
    )


@recorded
def python_errors_that_are_ignored(_):
    halves = D.range(-2, 3).map(lambda x: tf.numpy_function(lambda x: np.int64(12 // int(x)), [x], tf.int64))
    return halves.map(lambda x: x + 1).ignore_errors()


@recorded
def unfilled_cache_of_a_shuffle(_):
    return D.range(20).shuffle(20).cache().take(7)


@recorded
def filled_cache_of_a_changed_variable(_):
    scale = tf.Variable(2, dtype=tf.int64)
    cached = D.range(4).map(lambda x: x * scale).cache()
    list(cached)
    scale.assign(3)
    return cached


@recorded
def filled_cache_of_a_spent_generator(_):
    once = iter(range(4))
    cached = generated(lambda: once).map(lambda x: x + 1).cache()
    list(cached)
    return cached.repeat(2)


@recorded
def unseeded_sample_split_in_two(_):
    mixed = D.sample_from_datasets([D.range(10), D.range(100, 110)])
    return mixed.take(12).concatenate(mixed.skip(12))


@recorded
def subclass_with_its_own_iteration(_):
    class Doubled(type(D.range(1))):
        def __iter__(self):
            return (2 * x for x in super().__iter__())

    return Doubled(4)


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


@embedded
def csv_with_a_header(folder):
    path = write_text(folder / "rows [1] é.csv", 'n,text\n1,"a,b"\n,c\n')
    return tf.data.experimental.CsvDataset(path, [0, "none"], header=True)


@embedded
def csv_by_pattern(folder):
    for part in range(2):
        write_text(folder / f"{part}.csv", f"x,y\n{part},1\n5,0\n")
    return tf.data.experimental.make_csv_dataset(str(folder / "*.csv"), 3, label_name="y", shuffle=False)


@embedded
def compressed_fixed_length_records(folder):
    (folder / "records.gz").write_bytes(gzip.compress(b"HHaabbccF"))
    return tf.data.FixedLengthRecordDataset(str(folder / "records.gz"), 2, 2, 1, compression_type="GZIP")


@embedded
def records_read_in_parallel(folder):
    for part in range(3):
        with tf.io.TFRecordWriter(str(folder / f"{part}.tfrecord")) as writer:
            for index in range(part + 1):
                writer.write(f"{part}-{index}")
    files = D.list_files(str(folder / "*.tfrecord"), seed=1)
    return tf.data.TFRecordDataset(files, num_parallel_reads=2)


@embedded
def labels_from_paths(folder):
    for label in ("cat", "dog"):
        write_text(folder / label / "1.txt", f"a {label}")
    files = D.list_files(str(folder / "*" / "*.txt"), shuffle=False)
    return files.map(lambda path: (path, tf.strings.split(path, "/")[-2], tf.io.read_file(path)))


@embedded
def keras_image_folder(folder):
    for index in range(6):
        image = tf.io.encode_png(tf.fill([5, 5, 3], np.uint8(index)))
        tf.io.write_file(str(folder / "ab"[index % 2] / f"{index}.png"), image)
    return tf.keras.utils.image_dataset_from_directory(str(folder), image_size=(4, 4), batch_size=4, seed=1)


@embedded
def keras_text_folder(folder):
    for index in range(4):
        write_text(folder / "ab"[index % 2] / f"{index}.txt", f"text {index}")
    return tf.keras.utils.text_dataset_from_directory(str(folder), batch_size=2, seed=1)


@embedded
def saved_dataset(folder):
    D.range(6).map(lambda x: {"x": x, "r": tf.ragged.range([x])}).save(str(folder / "saved"), compression="GZIP")
    return D.load(str(folder / "saved"), compression="GZIP")


@embedded
def paths_listed_in_a_file(folder):
    listing = write_text(folder / "list.txt", "\n".join(write_text(folder / f"{n}.txt", f"{n}!") for n in range(3)))
    return tf.data.TextLineDataset(listing).map(tf.io.read_file).repeat()


@embedded
def paths_from_a_generator(folder):
    paths = [write_text(folder / f"{n}.txt", f"{n}\n-") for n in range(3)]
    return generated(paths, tf.TensorSpec([], tf.string)).repeat().flat_map(tf.data.TextLineDataset)


@embedded
def folder_listed_as_it_runs(folder):
    write_text(folder / "only.txt", "here")
    patterns = D.from_tensors(str(folder / "*.txt"))
    return patterns.flat_map(lambda pattern: D.list_files(pattern, shuffle=False)).repeat().map(tf.io.read_file)


@embedded
def database_rows(folder):
    connection = sqlite3.connect(folder / "rows.db")
    connection.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (1), (2);")
    connection.close()
    return tf.data.experimental.SqlDataset("sqlite", str(folder / "rows.db"), "SELECT n FROM t", (tf.int64,))
