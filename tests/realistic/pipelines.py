"""Pipelines as practitioners write them, over tiny generated files. Each takes an empty folder for those files."""

import numpy as np
import tensorflow as tf

D = tf.data.Dataset
AUTOTUNE = tf.data.AUTOTUNE
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "café"]
PIPELINES = {}
# The benchmark raises these: how many times as many files, records in each file, and pixels along an image's side.
FILES, RECORDS, PIXELS = 1, 1, 1


def realistic(build):
    PIPELINES[build.__name__] = build
    return build


def png(number, channels=3):
    pixels = np.random.default_rng(number).integers(
        0, 256, ((10 + number % 3) * PIXELS, 12 * PIXELS, channels), np.uint8
    )
    return tf.io.encode_png(pixels).numpy()


def sentence(number):
    return " ".join(np.random.default_rng(number).choice(WORDS, 2 + number % 7))


def write_classes(folder, suffix, contents):
    for number in range(14 * FILES * PIXELS):
        path = folder / ("cats", "dogs")[number % 2] / f"{number}{suffix}"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(contents(number))
    return str(folder)


def write_records(folder):
    for shard in range(3 * FILES):
        with tf.io.TFRecordWriter(str(folder / f"train-{shard}.tfrecord")) as writer:
            for number in range(shard * 5 * PIXELS, (shard + 1) * 5 * PIXELS):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(png(number))
                example.features.feature["label"].int64_list.value.append(number % 4)
                writer.write(example.SerializeToString())
    return str(folder / "train-*.tfrecord")


def write_copies(folder, name, text):
    paths = [folder / f"{number}-{name}" for number in range(FILES)]
    for path in paths:
        path.write_text(text, "utf-8")
    return list(map(str, paths))


def write_lines(folder, name="corpus.txt", first=0):
    return write_copies(folder, name, "".join(sentence(number) + "\n" for number in range(first, first + 24)) * RECORDS)


def write_table(folder):
    rows = (f"{20 + n},{n / 7:.3f},{WORDS[n % 5]},{n % 2}\n" for n in range(22 * RECORDS))
    return write_copies(folder, "table.csv", "age,income,city,label\n" + "".join(rows))


def parse(record):
    features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
    example = tf.io.parse_single_example(record, features)
    return tf.io.decode_png(example["image"], 3), tf.cast(example["label"], tf.int32)


def records(folder):
    files = D.list_files(write_records(folder))
    return files.interleave(tf.data.TFRecordDataset, cycle_length=2, num_parallel_calls=AUTOTUNE)


def arrays(count=14):
    images = np.random.default_rng(0).integers(0, 256, (count, 10, 10, 3), np.uint8)
    return D.from_tensor_slices((images, np.arange(count, dtype=np.int32) % 4))


def crop_and_flip(image):
    image = tf.image.random_crop(tf.image.convert_image_dtype(image, tf.float32), [8, 8, 3])
    return tf.image.random_flip_left_right(image)


def tokenizer():
    ids = tf.range(1, len(WORDS) + 1, dtype=tf.int64)
    table = tf.lookup.StaticVocabularyTable(tf.lookup.KeyValueTensorInitializer(WORDS, ids), 2)
    return lambda line: tf.cast(table.lookup(tf.strings.split(line)), tf.int32)


@realistic
def keras_image_folder(folder):
    images = tf.keras.utils.image_dataset_from_directory(
        write_classes(folder, ".png", png), image_size=(8, 8), batch_size=3
    )
    layers = tf.keras.layers
    augment = tf.keras.Sequential([tf.keras.Input([8, 8, 3]), layers.RandomFlip(), layers.RandomRotation(0.1)])
    return images.map(lambda x, y: (augment(x, training=True), y), AUTOTUNE).prefetch(AUTOTUNE)


@realistic
def keras_text_folder(folder):
    classes = write_classes(folder, ".txt", lambda number: sentence(number).encode())
    return tf.keras.utils.text_dataset_from_directory(
        classes, batch_size=2, validation_split=0.25, subset="training", seed=1
    )


@realistic
def keras_audio_folder(folder):
    def wav(number):
        return tf.audio.encode_wav(
            np.sin(np.arange(40 * RECORDS + number, dtype=np.float32) * number)[:, None], 8000
        ).numpy()

    return tf.keras.utils.audio_dataset_from_directory(write_classes(folder, ".wav", wav), batch_size=3)


@realistic
def keras_time_series(_):
    readings = np.random.default_rng(0).normal(size=(30, 2)).astype(np.float32)
    return tf.keras.utils.timeseries_dataset_from_array(readings, readings[4:, 0], 4, batch_size=4, shuffle=True)


@realistic
def csv_table(folder):
    return tf.data.experimental.make_csv_dataset(write_table(folder), 4, label_name="label", shuffle_buffer_size=30)


@realistic
def classification_with_mixup(folder):
    def augment(image, label):
        image = tf.image.resize(crop_and_flip(image), [6, 6])
        choices = [
            lambda: tf.image.random_brightness(image, 0.2),
            lambda: tf.image.random_contrast(image, 0.8, 1.2),
            lambda: image,
        ]
        return tf.switch_case(tf.random.uniform([], 0, 3, tf.int32), choices), tf.one_hot(label, 4)

    def mixup(images, labels):
        one, other = tf.random.gamma([], 0.4), tf.random.gamma([], 0.4)
        weight, partners = one / (one + other + 1e-9), tf.random.shuffle(tf.range(4))
        return tuple(weight * each + (1 - weight) * tf.gather(each, partners) for each in (images, labels))

    examples = records(folder).shuffle(8).repeat().map(parse, AUTOTUNE).map(augment, AUTOTUNE)
    return examples.batch(4, drop_remainder=True).map(mixup).prefetch(AUTOTUNE)


@realistic
def decoded_before_the_shuffle(folder):
    examples = records(folder).map(parse, AUTOTUNE).ignore_errors().shuffle(6)
    return examples.map(lambda image, label: {"image": crop_and_flip(image), "label": label}).batch(2)


@realistic
def paired_views(_):
    def view(image, _):
        image = crop_and_flip(image)
        return tf.cond(tf.random.uniform([]) < 0.8, lambda: tf.image.random_saturation(image, 0.5, 1.5), lambda: image)

    views = [arrays().shuffle(14, seed=26).map(view, AUTOTUNE).batch(3) for _ in range(2)]
    return D.zip(tuple(views)).repeat(2)


@realistic
def image_and_mask(folder):
    def branch(kind, channels):
        paths = [folder / f"{kind}-{number}.png" for number in range(10 * FILES * PIXELS)]
        for number, path in enumerate(paths):
            path.write_bytes(png(number, channels))
        images = D.from_tensor_slices(list(map(str, paths))).map(
            lambda p: tf.io.decode_png(tf.io.read_file(p), channels)
        )
        resized = images.map(lambda image: tf.image.resize(image, [8, 8], "nearest"))
        return resized.map(lambda image: tf.image.random_flip_left_right(image, seed=42))

    return D.zip((branch("image", 3), branch("mask", 1))).shuffle(10).batch(3).repeat()


@realistic
def weighted_mixture(folder):
    names = ["web.txt", "books.txt"]
    corpora = [tf.data.TextLineDataset(write_lines(folder, name, 50 * n)) for n, name in enumerate(names)]
    tagged = [lines.shuffle(8).repeat().map(lambda line, n=n: (line, n)) for n, lines in enumerate(corpora)]
    return D.sample_from_datasets(tagged, [0.7, 0.3]).batch(4)


@realistic
def packed_tokens(folder):
    def hide_some(block):
        hidden = tf.random.uniform([8]) < 0.15
        return {"inputs": tf.where(hidden, 0, block), "targets": block, "hidden": hidden}

    tokens = tf.data.TextLineDataset(write_lines(folder)).shuffle(24).map(tokenizer(), AUTOTUNE)
    return tokens.unbatch().batch(8, drop_remainder=True).map(hide_some).batch(2)


@realistic
def bucketed_tokens(folder):
    tokens = tf.data.TextLineDataset(write_lines(folder)).map(tokenizer()).filter(lambda ids: tf.size(ids) < 8)
    pairs = tokens.map(lambda ids: (ids[:-1], ids[1:])).cache().shuffle(24)
    return pairs.bucket_by_sequence_length(lambda inputs, _: tf.size(inputs), [3, 5], [4, 3, 2])


@realistic
def few_shot_episodes(_):
    classes = [arrays(6).map(lambda image, _, n=n: (image, n)).shuffle(6).repeat().batch(2) for n in range(4)]
    ways = D.range(10).flat_map(lambda _: D.from_tensor_slices(tf.random.shuffle(tf.range(4, dtype=tf.int64))[:3]))
    return D.choose_from_datasets(classes, ways).batch(3, drop_remainder=True)


@realistic
def transitions_of_episodes(_):
    def steps(episode):
        length = 3 + episode % 4
        step = {"action": tf.cast(tf.range(length), tf.int32), "is_last": tf.range(length) == length - 1}
        return D.from_tensor_slices({**step, "reward": tf.fill([length], tf.cast(episode, tf.float16))})

    def pairs(episode):
        return episode.window(2, 1, drop_remainder=True).flat_map(lambda window: D.zip(window).batch(2))

    return D.range(7).shuffle(7).map(steps).interleave(pairs, 2).shuffle(5).batch(3)


@realistic
def padded_evaluation(_):
    real = arrays().map(lambda image, label: {"image": tf.cast(image, tf.float32) / 255, "label": label, "real": True})
    blank = D.from_tensors({"image": tf.zeros([10, 10, 3]), "label": 0, "real": False})
    return real.concatenate(blank.repeat(4)).batch(3, drop_remainder=True).take(5).prefetch(1)


@realistic
def recommendations(_):
    count, rng = 2000, np.random.default_rng(0)
    columns = {
        "user": rng.integers(0, 99, count, np.int32),
        "title": rng.choice(WORDS[:-1], count),
        "embedding": rng.normal(size=(count, 40)).astype(np.float32),
        "clicked": rng.random(count) < 0.1,
    }
    train = D.from_tensor_slices(columns).shuffle(count, seed=42, reshuffle_each_iteration=False).take(100)
    return train.shuffle(100).batch(16)
