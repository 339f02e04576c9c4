"""Wrote `seeds-1`, which holds what release 2 gave for a seed: `python -m testdata.make_seeds`, with that release.

The folder has seeded blobs, a store of pinned rounds, and pickles that between them hold every private name.
`tests/replay/test_frozen_seeds.py` reads them. The script writes only what is missing. Run it first on the oldest
TensorFlow, for the pickles, since NumPy 1 cannot read those of NumPy 2. Then run it twice on the newest.
"""

import collections
import io
import itertools
import json
import pathlib
import pickle
import random
import tarfile
import tempfile
import warnings

import numpy as np
import tensorflow as tf

import dataset_serialization as ds

FOLDER = pathlib.Path(__file__).parent / "seeds-1"
D = tf.data.Dataset

# A pipeline is one source, some steps and one end. Each takes and gives int64 scalars, so that its values are the same
# on every processor.
SOURCES = [
    "D.range({n})",
    "D.from_tensor_slices(np.arange({n}) * 3)",
    "D.from_tensor_slices(np.arange({n})).filter(lambda x: x != 2)",
    "D.from_tensors(np.int64(5)).repeat({n})",
    "D.range({n}).batch(2).unbatch()",
    "D.range(3).interleave(lambda i: D.range(i * 50, i * 50 + {n}).shuffle(5), cycle_length=2)",
    "D.sample_from_datasets([D.range({n}).map(noisy), D.range(100, 106).shuffle(6)], seed=3)",
    "D.random(1, rerandomize_each_iteration=True).take({n}).map(lambda x: x % 1000)",
]
STEPS = [
    ".shuffle({n})",
    ".shuffle({k}, seed={seed})",
    ".shuffle({n}, seed={seed}, reshuffle_each_iteration=False)",
    ".repeat({k})",
    ".map(noisy).repeat({k})",
    ".take({n})",
    ".skip({k})",
    ".shard(2, 1)",
    ".cache()",
    ".prefetch(2)",
    ".concatenate(D.range({k}).map(noisy))",
    ".map(noisy, num_parallel_calls=2)",
    ".map(lambda x: x + draw(seed={seed}))",
    ".map(lambda x: x + called() - called())",
    ".map(lambda x: x + tf.cond(x % 2 == 0, draw, lambda: -draw(seed={seed})))",
    ".map(lambda x: x + tf.switch_case(tf.cast(x % 3, tf.int32), [draw, lambda: x, lambda: -draw()]))",
    ".map(lambda x: x + in_loop(draw))",
    ".map(lambda x: x + in_loop(lambda: tf.cond(draw() > 500, lambda: in_loop(draw), draw)))",
    ".map(lambda x: x + rounded(tf.random.normal([])) + rounded(tf.random.truncated_normal([2]))[1])",
    ".map(lambda x: x + tf.random.categorical([[0.0, 1.0, 2.0]], 1)[0, 0] + tf.random.poisson([], 9.0, tf.int64))",
    ".map(lambda x: x + rounded(tf.random.gamma([], 2.0)) + tf.image.random_crop(tf.range(x, x + 9), [2])[0])",
    ".map(with_generator({seed}))",
    ".map(with_layer({seed}))",
    ".map(lambda x: x + D.range(3).map(noisy).reduce(np.int64(0), lambda a, b: a + b + draw()))",
    ".filter(lambda x: draw() > 200)",
    ".filter(lambda x: draw(seed={seed}) > 200)",
    ".filter(lambda x: x % 3 > 0)",
    ".scan(np.int64(0), lambda total, x: (total + 1, x + total + draw()))",
    ".batch({k}).map(tf.random.shuffle).unbatch()",
    ".flat_map(lambda x: D.range(x, x + 2).shuffle(2).map(noisy).repeat(2))",
    ".window({k}).flat_map(lambda window: window.map(noisy).shuffle(4))",
    ".group_by_window(lambda x: draw() % 2, lambda _, group: group.map(noisy).shuffle(3), 3)",
    ".enumerate().map(lambda i, x: i + noisy(x))",
    ".apply(lambda d: D.zip(d, D.range(99).map(noisy)).map(tf.add))",
]
ENDS = ["", "", ".batch({k})", ".repeat().batch({k})", ".batch({k}, drop_remainder=True).map(noisy)"]

# Branches under one seed. Release 2 made these agree.
TWINS = [
    "D.zip(client.map(twin), client.map(twin)).repeat(3)",
    "D.zip(client.shuffle(9, seed=1), client.shuffle(9, seed=1)).repeat(3)",
    "D.zip(unsized(client).map(twin), unsized(client).map(twin)).repeat(3)",
    "D.zip(client.map(with_layer(1)), client.map(with_layer(1))).repeat(2)",
    "client.map(lambda x: (x, twin(x))).map(lambda x, y: (twin(x), y)).repeat(2)",
    "client.map(twin).repeat(2).map(twin)",
    "client.map(twin).shuffle(4).map(twin).repeat(2)",
    "client.map(twin).repeat(2).concatenate(unsized(client).map(twin).repeat(2))",
]
# Release 2 gave wrong values for these. A blob may give others now, but a pinned round may not.
WRONG = [
    "D.zip(D.range(6).map(noisy).map(twin), unsized(client).map(twin)).repeat(4)",
    "D.zip(unsized(client).map(twin).repeat(4), unsized(client).repeat(4).map(twin))",
    "D.zip(client.map(twin).repeat(4), client.repeat(4).map(twin))",
    "D.zip(client.map(twin), D.range(1).flat_map(lambda _: D.range(9).map(twin)))",
    "D.zip(client.shuffle(9, seed=1), D.range(1).flat_map(lambda _: D.range(6).shuffle(9, seed=1)))",
    "client.batch(99).flat_map(lambda rows: D.from_tensor_slices(tf.random.shuffle(rows, seed=1)[:3]))",
    "client.batch(99).map(lambda rows: tf.random.shuffle(rows, seed=1)[:3]).unbatch()",
    "client.flat_map(lambda x: D.range(9).shuffle(9, seed=draw(seed=1)).take(3))",
]


# An unseeded stage that draws once inside a function. Its values follow from its place among the graph's nodes.
DRAWING_ONCE = [
    "client.flat_map(lambda x: D.range(x, x + 5).shuffle(5, reshuffle_each_iteration=False))",
    "client.map(noisy).interleave(lambda x: D.sample_from_datasets([D.range(3), D.range(x, x + 3)]), 2).repeat(2)",
    "client.shuffle(4).flat_map(lambda _: D.random().take(2)).map(lambda x: x % 1000).batch(2)",
    "client.flat_map(lambda _: words().map(tf.strings.length).shuffle(9, reshuffle_each_iteration=False))",
]


def words():
    """Reads a file that any Linux has, which is empty, and then gives a few strings."""
    return tf.data.TextLineDataset("/dev/null").concatenate(D.from_tensor_slices(["a" * size for size in range(5)]))


def draw(seed=None):
    return tf.random.uniform([], 0, 1000, tf.int64, seed=seed)


called = tf.function(draw)


def noisy(x):
    return x + draw()


def twin(x):
    return x + draw(seed=3)


def unsized(dataset):
    return dataset.filter(lambda x: x >= 0)


def rounded(x):
    return tf.cast(x * 10, tf.int64)


def in_loop(function):
    return tf.reduce_sum(tf.map_fn(lambda _: function(), tf.zeros(2, tf.int64)))


def with_generator(seed):
    with tf.init_scope():
        generator = tf.random.Generator.from_seed(seed)
    return lambda x: x + generator.uniform([], 0, 1000, tf.int64)


def with_layer(seed):
    with tf.init_scope():
        layer = tf.keras.layers.Dropout(0.5, seed=seed)
    return lambda x: x + rounded(tf.reduce_sum(layer(2.0 ** tf.range(8.0), training=True)))


def random_pipeline(rng, source=None):
    parts = [source or rng.choice(SOURCES), *rng.choices(STEPS, k=rng.randint(1, 3)), rng.choice(ENDS)]
    return "".join(
        part.format(n=rng.randint(4, 9), k=rng.randint(2, 3), seed=10 + position) for position, part in enumerate(parts)
    )


def two_passes(dataset):
    """Returns the first elements of two passes, each as one list of numbers."""
    return [
        [number for element in itertools.islice(dataset, 14) for number in np.ravel(element).tolist()] for _ in range(2)
    ]


def lines_of_blobs(rng):
    lines = [f"D.range(5){step}.repeat(2)".format(n=5, k=2, seed=10) for step in STEPS]
    lines += [line.replace("client", "D.range(6)") for line in [*TWINS, WRONG[2]]]
    return lines + [random_pipeline(rng) for _ in range(160)]


def lines_of_pins(rng):
    lines = [f"client{step}.repeat(2)".format(n=5, k=2, seed=10) for step in STEPS]
    return lines + TWINS + WRONG + [random_pipeline(rng, "client") for _ in range(20)]


def write_blobs(name, lines, rng):
    expected = []
    with tarfile.open(FOLDER / f"{name}.tar.xz", "w:xz") as archive:
        for number, line in enumerate(lines):
            blob = ds.serialize_dataset(eval(line))
            member = tarfile.TarInfo(f"{number}.zip")
            member.size = len(blob)
            archive.addfile(member, io.BytesIO(blob))
            options = {"seed": number - 3, **rng.choice([{}, {}, {"shard": [1, 2]}, {"skip": 2}])}
            passes = two_passes(ds.deserialize_dataset(blob, **options))
            expected.append({"pipeline": line, "options": options, "passes": passes})
    write_lines(FOLDER / f"{name}.jsonl", expected)


def write_pins(name, lines, folder):
    expected = []
    with ds.ClientStore(folder / "rounds.store", "w") as store:
        store["rows"] = D.from_tensor_slices(np.arange(6))
        store["lazy"] = D.range(6).map(lambda x: x * 2)
        store["random"] = D.range(3).map(noisy).repeat(2).shuffle(4)
        for number, line in enumerate(lines):
            is_split = number % 5 == 4
            clients = ["rows", "lazy" if is_split or number % 2 else "random"]
            view = store.split(0.2)[0] if is_split else store
            view.preprocess(eval(f"lambda client: {line}")).pin_round(number, clients, seed=number)
        store.pin_round(len(lines), ["random"], seed=1)
        for number, line in enumerate([*lines, "client"]):
            passes = {client_id: two_passes(client) for client_id, client in store.round(number).items()}
            expected.append({"pipeline": line, "passes": passes})
        store.compact()
    with tarfile.open(FOLDER / f"{name}.tar.xz", "w:xz") as archive:
        archive.add(folder / "rounds.store", "rounds.store", filter=without_owner)
    write_lines(FOLDER / f"{name}.jsonl", expected)


def write_pickles(folder):
    """Writes pickles, and the files that they open. Their paths are made relative to the working folder."""
    with ds.ClientStore(folder / "clients.store", "w") as store:
        store.add_partitioned({"x": np.arange(12), "user": np.arange(12) % 2}, "user", drop_key=True)
        ds.publish_store(store, folder / "published")
    ds.save_dataset(D.range(3).map(lambda n: tf.ragged.range([n, 1])), folder / "rows.zip", record="all")
    ds.save_dataset(D.from_tensors(tf.sparse.eye(2)), folder / "sparse.zip", record="all")
    point = collections.namedtuple("Point", "x y", module="not_loaded")
    ds.save_dataset(D.from_tensors(point(1, 2)), folder / "point.zip")
    ds.enable_pickling()
    store, clients = ds.ClientStore(folder / "clients.store"), ds.arrays.open_store(folder / "clients.store")
    things = {
        "dataset": D.range(3),
        "rows of a file": ds.arrays.load_arrays(folder / "rows.zip"),
        "rows of bytes": ds.arrays.load_arrays((folder / "rows.zip").read_bytes()),
        "rows of a client": clients["1"],
        "ragged row": ds.arrays.load_arrays(folder / "rows.zip")[2],
        "sparse row": ds.arrays.load_arrays(folder / "sparse.zip")[0],
        "rebuilt namedtuple": next(ds.load_dataset(folder / "point.zip").as_numpy_iterator()),
        "inspection": ds.inspect_dataset(folder / "rows.zip"),
        "store": store,
        "view": store.subset(["1"]).split(0.3)[0].preprocess(lambda client: client.map(lambda e: noisy(e["x"]))),
        "published store": ds.ClientStore(folder / "published"),
        "arrays": clients.split(0.3)[1],
        "iid": ds.partitioners.iid(2, weights=[1, 2], seed=1),
        "dirichlet": ds.partitioners.dirichlet(2, "y", 0.5, min_size=2, seed=1),
        "classes_per_client": ds.partitioners.classes_per_client(2, "y", 2, seed=1),
    }
    absolute = bytes(folder)
    (folder / "pickles").mkdir()
    for name, thing in things.items():
        (folder / "pickles" / name).write_bytes(pickle.dumps(thing).replace(absolute, b".".ljust(len(absolute), b"/")))
    expected = {name: contents(thing) for name, thing in things.items()}
    (FOLDER / "pickles.json").write_text(json.dumps(expected, indent=1) + "\n")
    with tarfile.open(FOLDER / "pickles.tar.xz", "w:xz") as archive:
        archive.add(folder, ".", filter=without_owner)


def contents(thing):
    """Returns what a user can read from one of the pickled things, as text."""
    if isinstance(thing, D):
        return repr(tf.nest.map_structure(lambda leaf: leaf.tolist(), list(thing.as_numpy_iterator())))
    if isinstance(thing, ds.ClientView):
        return repr({client_id: contents(client) for client_id, client in thing.cohort(1, list(thing)).items()})
    if isinstance(thing, ds.DatasetInfo):
        return repr((thing.cardinality, thing.element_spec))
    if isinstance(thing, collections.abc.Mapping):
        return repr({key: contents(value) for key, value in thing.items()})
    if isinstance(thing, (ds.arrays.Rows, tuple)):
        return repr([getattr(thing, "_fields", None), *map(contents, thing)])
    if isinstance(thing, (np.ndarray, np.generic)):
        return repr(thing.tolist())
    with tempfile.TemporaryDirectory() as folder, ds.ClientStore(f"{folder}/store", "w") as store:
        store.add_partitioned({"x": np.arange(12), "y": np.arange(12) % 3}, thing)
        return contents(store)


def without_owner(member):
    member.mtime, member.uid, member.gid, member.uname, member.gname = 0, 0, 0, "", ""
    return member


def write_lines(path, records):
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        if not (FOLDER / "pickles.json").exists():
            write_pickles(pathlib.Path(name))
        elif not (FOLDER / "blobs.jsonl").exists():
            write_pins("rounds", lines_of_pins(random.Random(1)), pathlib.Path(name))
            rng = random.Random(0)
            write_blobs("blobs", lines_of_blobs(rng), rng)
        elif not (FOLDER / "blobs-drawing-once.jsonl").exists():
            write_pins("rounds-drawing-once", DRAWING_ONCE * 2, pathlib.Path(name))
            lines = [line.replace("client", "D.range(3)") for line in DRAWING_ONCE]
            write_blobs("blobs-drawing-once", lines, random.Random(0))
