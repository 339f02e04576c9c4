"""The steps of random pipelines that look like users' code: tables, images, text, files, augmentation, Keras."""

import functools

import numpy as np
import tensorflow as tf

from tests import pipelines
from tests.differential import files, leaves
from tests.differential.given import EPOCHS, FRESH, UNSEEDED, Step, Trait
from tests.differential.leaves import as_written, number
from tests.support import D

TWIN_KEYS = ("one twin", "other twin")
_COLUMN_DTYPES = (np.uint8, np.bool_, np.float16, np.float32, np.float64, np.int64, np.int32, np.str_)


def _rows(g):
    return 5 + 2 * g.n


def _column(g, dtype, *shape):
    return (np.arange(_rows(g) * int(np.prod(shape))).reshape(-1, *shape) * g.n % 11).astype(dtype)


def _arrays(g):
    return D.from_tensor_slices((_column(g, _COLUMN_DTYPES[len(g.kind) % 8], 3), np.arange(_rows(g), dtype=np.int32)))


def _table(g):
    return D.from_tensor_slices({np.dtype(dtype).name: _column(g, dtype) for dtype in _COLUMN_DTYPES[g.n - 1 :]})


def _images(g):
    return D.from_tensor_slices(
        ({"image": _column(g, np.uint8, 4, 4, 3)}, _column(g, np.int32), _column(g, np.float32))
    )


def _decoded(path):
    return tf.io.decode_png(tf.io.read_file(path), channels=3)


def _image_files(g):
    labelled = D.from_tensor_slices((files.paths("*.png"), np.arange(7, dtype=np.int32)))
    return labelled.map(as_written(lambda path, label: (_decoded(path), label)), num_parallel_calls=g.n % 3 or None)


def _listed(pattern, **keywords):
    return D.list_files(str(files.folder() / pattern), **keywords)


def _parsed(record):
    features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
    example = tf.io.parse_single_example(record, features)
    return tf.io.decode_png(example["image"], channels=3), tf.cast(example["label"], tf.int32)


def _records(names, g):
    return names.interleave(as_written(tf.data.TFRecordDataset), 2, num_parallel_calls=g.n % 3 or None).map(
        as_written(_parsed)
    )


def _loaded_in_python(g):
    def size_of(path):
        with open(path, "rb") as file:
            return np.int32(len(file.read()))

    return _listed("*.png", seed=g.n).map(
        as_written(lambda path: tf.reshape(tf.numpy_function(size_of, [path], tf.int32), []))
    )


def _computed_paths(g):
    prefix = f"{files.folder()}/"
    return g.map(
        lambda element: (_decoded(tf.strings.join([prefix, tf.as_string(number(element) % 7), ".png"])), element)
    )


def _on_image(g, function, **keywords):
    """Changes an image, or a batch of them, as float32."""

    def fits(leaf):
        return leaf.dtype in (tf.uint8, tf.float32) and leaf.shape.rank in (3, 4) and leaf.shape[-1] == 3

    return g.change(fits, leaves.image, lambda image: function(tf.cast(image, tf.float32)), **keywords)


def _on_text(g, function):
    return g.change(lambda leaf: leaf.dtype == tf.string and leaf.shape.rank == 0, leaves.sentence, function)


def _tokenized(g):
    table = pipelines.static_table(leaves.WORDS, tf.range(len(leaves.WORDS)))
    return _on_text(g, lambda text: table.lookup(tf.strings.split(text)))


def _can_be_padded(dataset):
    specs = tf.nest.flatten(dataset.element_spec)
    is_dense = all(isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None for spec in specs)
    return is_dense and all(spec.shape.rank < 5 and spec.dtype != tf.bfloat16 for spec in specs)


def _padded(g):
    return (g.a if _can_be_padded(g.a) else g.numbers).padded_batch(g.n)


def _bucketed(g):
    dataset = g.a if _can_be_padded(g.a) else g.numbers
    return dataset.bucket_by_sequence_length(as_written(lambda *e: tf.cast(number(e) % 4, tf.int32)), [2], [g.n, 2])


def _flip_and_crop(image, seed):
    image = tf.image.random_flip_left_right(tf.image.resize(image, [4, 4]), seed=seed)
    return tf.image.random_crop(image, tf.concat([tf.shape(image)[:-3], [3, 3, 3]], 0), seed=seed and seed + 7)


def _sometimes(image, seed):
    image = tf.image.resize(image, [2, 2])
    jitter = functools.partial(tf.image.random_brightness, image, 9.0, seed=seed and seed + 7)
    return tf.cond(tf.random.uniform([], seed=seed) < 0.6, lambda: jitter(), lambda: image)


def _one_of(image, seed):
    branches = [
        lambda: image + tf.random.normal(tf.shape(image), seed=seed and seed + 7),
        lambda: tf.image.random_contrast(image, 0.5, 1.5, seed=seed and seed + 14),
        lambda: tf.reverse(image, [-2]),
    ]
    return tf.switch_case(tf.random.uniform([], 0, 3, tf.int32, seed=seed), branches)


def _in_a_loop(image, seed):
    """Turns of the loop that ran at the same time would race for the values of a seeded op."""

    def step(count, image):
        return count + 1, image + tf.random.uniform([], seed=seed)

    return tf.while_loop(lambda count, _: count < 2, step, (0, image), parallel_iterations=10 if seed is None else 1)[1]


def _dropout(image, seed):
    return tf.nn.dropout(image, 0.3, seed=seed)


def _compiled(g):
    """XLA ignores seeds, and compiles again for each shape."""
    noise = tf.function(lambda x: x + tf.random.normal([]), jit_compile=True, autograph=False)
    return g.map(lambda element: (noise(tf.cast(number(element), tf.float32)), element))


def _with_and_without_seed(name, augment):
    def unseeded(g):
        return _on_image(g, lambda image: augment(image, None), num_parallel_calls=g.n % 3 or None)

    return {
        name: Step(lambda g: _on_image(g, lambda image: augment(image, g.n)), EPOCHS | Trait.SEEDED_OP),
        f"unseeded {name}": Step(unseeded, FRESH),
    }


def _stateless(g):
    keyed = D.zip((g.a, D.random(g.n, rerandomize_each_iteration=True).batch(2, drop_remainder=True)))
    return keyed.map(as_written(lambda element, key: (element, tf.random.stateless_uniform([2], key))))


def _generator_object(g):
    generator = tf.random.Generator.from_seed(g.n)
    return _on_image(g, lambda image: image + generator.normal([]))


def _random_layer(g):
    layers = tf.keras.layers
    make = [
        lambda: layers.RandomFlip(seed=g.n),
        lambda: layers.RandomContrast(0.4, seed=g.n),
        lambda: layers.RandomBrightness(0.2, seed=g.n),
        lambda: layers.GaussianNoise(1.0, seed=g.n),
        lambda: layers.Dropout(0.3, seed=g.n),
    ]
    layer = make[g.n - 1]()
    return _on_image(g, lambda image: layer(tf.image.resize(image, [3, 3]), training=True))


def _fixed_layer(g):
    layers = tf.keras.layers
    if g.n > 3:
        text = (
            layers.TextVectorization(vocabulary=leaves.WORDS)
            if g.n == 4
            else layers.StringLookup(vocabulary=leaves.WORDS)
        )
        return _on_text(g, text)
    make = [
        lambda: layers.Rescaling(1 / 255),
        lambda: layers.Normalization(axis=None, mean=3.0, variance=4.0),
        lambda: layers.Resizing(2, 3),
    ]
    return _on_image(g, make[g.n - 1]())


def _twins(arrange):
    """Returns a step with two branches that draw from one seed. `arrange` takes a branch's maker and the input."""

    def build(g):
        def drawing(dataset):
            return dataset.map(as_written(lambda *_: tf.random.uniform([], 0, 2**30, tf.int32, seed=20 + g.n)))

        return D.zip(dict(zip(TWIN_KEYS, arrange(drawing, g.a), strict=True)))

    return Step(build, EPOCHS | Trait.SEEDED_OP | Trait.REOPENS)


def _of_unknown_size(dataset):
    return dataset.filter(as_written(lambda *_: True))


def _shuffled_twins(g):
    def shuffled(dtype):
        return D.range(_rows(g), output_type=dtype).shuffle(2 * g.n, seed=20 + g.n)

    other = _of_unknown_size(shuffled(tf.int64)).map(as_written(lambda x: tf.cast(x, tf.int32)))
    return D.zip(dict(zip(TWIN_KEYS, (shuffled(tf.int32), other), strict=True)))


def _image_and_mask(g):
    def flipped(element):
        image = leaves.image(number(element))
        return {key: tf.image.random_flip_up_down(tf.image.random_flip_left_right(image, 30), 31) for key in TWIN_KEYS}

    return g.map(flipped)


_FILES = Trait.FILES
SOURCES = {
    "arrays": Step(_arrays, inputs=0),
    "table": Step(_table, inputs=0),
    "images": Step(_images, inputs=0),
    "sentences": Step(lambda g: D.from_tensor_slices((leaves.WORDS * 2, np.arange(12, dtype=np.int32))), inputs=0),
    "lines": Step(lambda g: tf.data.TextLineDataset(files.paths("*.txt")[: g.n]), _FILES, 0),
    "csv": Step(lambda g: tf.data.experimental.CsvDataset(files.paths("*.csv"), [0, 0.0, ""], header=True), _FILES, 0),
    "image files": Step(_image_files, _FILES, 0),
    "records": Step(lambda g: _records(_listed("*.tfrecord", shuffle=False), g), _FILES, 0),
    "listed records": Step(lambda g: _records(_listed("*.tfrecord", seed=g.n), g), _FILES | EPOCHS, 0),
    "listed images": Step(lambda g: _listed("*.png").map(as_written(_decoded)), _FILES | FRESH | Trait.FRESH_ORDER, 0),
    "loaded in Python": Step(_loaded_in_python, EPOCHS | Trait.PYTHON, 0),
    "saved": Step(lambda g: D.load(str(files.folder() / "saved")), _FILES, 0),
    "shuffled twins": Step(_shuffled_twins, EPOCHS | Trait.SEEDED_OP, 0),
}
STAGES = {
    "computed paths": Step(_computed_paths, _FILES),
    "resize": Step(lambda g: _on_image(g, lambda image: tf.image.resize(image, [2, g.n]) / 255)),
    "to float16": Step(lambda g: _on_image(g, lambda image: tf.cast(image, tf.float16), num_parallel_calls=-1)),
    "tokenize": Step(_tokenized, Trait.RESOURCES),
    "padded batch of all": Step(_padded),
    "buckets": Step(_bucketed),
    "branch": Step(lambda g: _on_image(g, lambda x: tf.cond(tf.reduce_max(x) > 9 * g.n, lambda: -x, lambda: x))),
    **_with_and_without_seed("flip and crop", _flip_and_crop),
    **_with_and_without_seed("cond", _sometimes),
    **_with_and_without_seed("switch_case", _one_of),
    **_with_and_without_seed("loop", _in_a_loop),
    **_with_and_without_seed("dropout", _dropout),
    "jit_compile": Step(_compiled, FRESH),
    "stateless op": Step(_stateless, EPOCHS),
    "tf.random.Generator": Step(_generator_object, EPOCHS | Trait.COUNTS),
    "random layer": Step(_random_layer, EPOCHS | Trait.COUNTS | Trait.SEEDED_OP),
    "fixed layer": Step(_fixed_layer, Trait.RESOURCES),
    "unseeded split": Step(lambda g: g.a.shuffle(20, reshuffle_each_iteration=False).skip(g.n), UNSEEDED),
    "twins": _twins(lambda draw, a: (draw(a), draw(a))),
    "twins of unlike size": _twins(lambda draw, a: (draw(a), draw(_of_unknown_size(a)))),
    "twins across a repeat": _twins(lambda draw, a: (draw(a).repeat(2), draw(a.repeat(2)))),
    "twins across a function": _twins(
        lambda draw, a: (draw(a), D.range(1).flat_map(as_written(lambda _: draw(D.range(9)))))
    ),
    "image and mask": Step(_image_and_mask, EPOCHS | Trait.SEEDED_OP),
}
