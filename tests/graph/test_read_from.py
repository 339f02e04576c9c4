"""A blob reads only the files that the reader grants. Every file here is one that the test has just made."""

import ast
import contextlib
import os
import pickle
import re
import sqlite3
import warnings

import hypothesis
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from hypothesis import strategies

import dataset_serialization as ds
from dataset_serialization import _options, _pickled_datasets, _reader, tensor_json
from dataset_serialization._graph.ir.path_grants import Grant, Kind
from dataset_serialization._graph.read import grants
from dataset_serialization._tensorflow import protos
from tests import support
from tests.graph.test_files import working_in
from tests.pipelines import write_text
from tests.support import D, exact_pass, values

ANY_FILE = ("read_files",)


def hidden(text):
    """A dataset of one string that the audit cannot see."""
    return D.from_tensors(tf.io.encode_base64(os.fsencode(text))).map(tf.io.decode_base64)


def known(text):
    return D.from_tensors(os.fsencode(text))


def unchanged(dataset, **policy):
    """Reads the graph that TensorFlow writes, as a TFF message holds it: the writer has fixed none of its paths."""
    return _reader.read_graph(support.graph_of(dataset), dataset.element_spec, allow=_options.permissions(**policy))


def written(dataset, **policy):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # About missing files.
        return ds.deserialize_dataset(support.write(dataset), **policy)


def suggested(blob):
    """Returns the `read_from` that the refusal of a blob tells the reader to pass."""
    try:
        ds.deserialize_dataset(blob)
    except ds.NotAllowedError as error:
        return ast.literal_eval(re.search(r"read_from=(\[.*?'\])", str(error))[1])
    raise AssertionError("the blob loaded with no grant")


def database(path):
    with contextlib.closing(sqlite3.connect(path / "rows.db")) as connection:
        connection.executescript(f"CREATE TABLE t (n); INSERT INTO t VALUES ('{path.name}')")
    return str(path / "rows.db")


def query(name):
    return tf.data.experimental.SqlDataset("sqlite", name, "SELECT n FROM t", tf.string)


def records(folder):
    with tf.io.TFRecordWriter(str(folder / "a.tfrecord")) as writer:
        writer.write(folder.name.encode())
    return str(folder / "a.tfrecord")


def checkpoint(folder):
    tf.raw_ops.SaveV2(prefix=str(folder / "model"), tensor_names=["a"], shape_and_slices=[""], tensors=[folder.name])
    return str(folder / "model")


def restore(prefix):
    return tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=["a"], shape_and_slices=[""], dtypes=[tf.string])[0]


def saved(folder):
    D.from_tensors(folder.name).save(str(folder / "saved"))
    return str(folder / "saved")


def load_saved(path):
    pass_on = tf.function(
        lambda shards: tf.data.experimental.to_variant(
            tf.data.experimental.from_variant(shards, tf.data.DatasetSpec(STRING)).flat_map(lambda shard: shard)
        )
    ).get_concrete_function(tf.TensorSpec([], tf.variant))
    variant = tf.raw_ops.LoadDataset(
        path=path, reader_func_other_args=[], output_types=[tf.string], output_shapes=[[]], reader_func=pass_on
    )
    return tf.data.experimental.from_variant(variant, STRING)


def first_word(path):
    table = tf.raw_ops.HashTableV2(key_dtype=tf.int64, value_dtype=tf.string, shared_name=f"words_{id(path)}")
    filled = tf.raw_ops.InitializeTableFromTextFileV2(table_handle=table, filename=path, key_index=-1, value_index=-2)
    with tf.control_dependencies([filled]):
        return tf.raw_ops.LookupTableFindV2(table_handle=table, keys=np.int64(0), default_value="")


def listing_stage(pattern):
    return tf.data.experimental.from_variant(tf.raw_ops.MatchingFilesDataset(patterns=pattern), STRING)


def text_file(folder):
    return str(folder / "a.txt")


STRING = tf.TensorSpec([], tf.string)
# How to make a file whose contents or name tell its folder, and how to read a dataset of such paths.
READERS = {
    "read_file": (text_file, lambda paths: paths.map(tf.io.read_file)),
    "lines": (text_file, lambda paths: paths.interleave(tf.data.TextLineDataset)),
    "csv": (text_file, lambda paths: paths.flat_map(lambda path: tf.data.experimental.CsvDataset(path, [""]))),
    "fixed_length": (text_file, lambda paths: paths.flat_map(lambda path: tf.data.FixedLengthRecordDataset(path, 1))),
    "records": (records, tf.data.TFRecordDataset),
    "table": (text_file, lambda paths: paths.map(first_word)),
    "listing": (lambda folder: f"{folder}/*.txt", lambda paths: paths.map(tf.io.matching_files)),
    "listing_stage": (lambda folder: f"{folder}/*.txt", lambda paths: paths.flat_map(listing_stage)),
    "database": (database, lambda paths: paths.flat_map(query)),
    "checkpoint": (checkpoint, lambda paths: paths.map(restore)),
    "saved": (saved, lambda paths: paths.flat_map(load_saved)),
}
WAYS_OUT = (
    "{private}/a.txt",
    "{data}/../data-private/a.txt",
    "{data}/inner/../../data-private/a.txt",
    "{data}//.//../data-private/a.txt",
    "{data}/" + "x/" * 30 + "../" * 31 + "data-private/a.txt",
    "{data}/caf\udce9/../../data-private/a.txt",
    "{private}/a.txt\0/../../data/a.txt",
    "{data}/..\0/a.txt",
    "file://{private}/a.txt",
    "file://{data}/../data-private/a.txt",
    "file://host{private}/a.txt",
    "../data-private/a.txt",
    "x/../../../../../../../../../../../..{private}/a.txt",
    "ram://x/../../../../../../../../../../../..{private}/a.txt",
    "{private}/a.txt\n{data}/a.txt",
)
WAYS_IN = (
    "{data}/a.txt",
    "/{data}//./a.txt",
    "/..{data}/a.txt",
    "{private}/../data/a.txt",
    "{data}/missing/deeper/../../a.txt",
    "file://{data}/a.txt",
    "a.txt",
    "../data/a.txt",
)


class FoldersTestCase(support.TestCase):
    def setUp(self):
        self.root = self.folder().resolve()
        self.data, self.private = self.root / "data", self.root / "data-private"
        for folder in (self.data, self.private):
            write_text(folder / "a.txt", folder.name)
        (self.data / "inner").mkdir()

    def assert_stopped(self, dataset):
        with self.assertRaisesRegex(tf.errors.OpError, "read_from does not grant"):
            next(iter(dataset))


class GrantTest(FoldersTestCase):
    @parameterized.parameters(*READERS)
    def test_every_kind_of_op(self, name):
        make, read = READERS[name]
        inside, outside = make(self.data), make(self.private)
        expected = exact_pass(read(known(inside)))
        for paths in (known, hidden):
            self.assertRaises(ds.NotAllowedError, unchanged, read(paths(inside)))
            self.assertEqual(exact_pass(unchanged(read(paths(inside)), read_from=self.data)), expected)
        with self.assertRaisesRegex(ds.NotAllowedError, f"read_from=.'{self.data}', '{self.private}(/saved)?'"):
            unchanged(read(known(outside)), read_from=self.data)
        self.assert_stopped(unchanged(read(hidden(outside)), read_from=self.data))

    @parameterized.parameters(unchanged, written)
    def test_spellings(self, load):
        """One pipeline reads them all, since an iterator goes on after an error."""
        ways_out, ways_in = ([way.format_map(vars(self)) for way in ways] for ways in (WAYS_OUT, WAYS_IN))
        encoded = [tf.io.encode_base64(os.fsencode(way)) for way in (*ways_out, *ways_in)]
        dataset = D.from_tensor_slices(encoded).map(lambda text: tf.io.read_file(tf.io.decode_base64(text)))
        with working_in(self.data):
            copy = load(dataset, allow=["network"], read_from=".")
            for way in ways_out:
                with self.subTest(ascii(way)), self.assertRaises(ds.NotAllowedError):
                    load(tf.data.experimental.CsvDataset(os.fsencode(way), [""]), allow=["network"], read_from=".")
            for way in ways_in:
                lines = tf.data.experimental.CsvDataset(way, [""])
                self.assertEqual(values(load(lines, read_from=".")), [(b"data",)], way)
        with working_in(self.private):  # A relative name keeps the meaning that it was judged by.
            iterator = iter(copy)
            for way in ways_out:
                with self.subTest(ascii(way)), self.assertRaisesRegex(tf.errors.OpError, "read_from does not grant"):
                    next(iterator)
            self.assertEqual(values(iterator), [b"data"] * len(ways_in))

    @support.seeded(150)
    @hypothesis.given(strategies.lists(strategies.sampled_from(["a", "ab", ".a", "...", ".", "..", ""]), max_size=12))
    def test_verdict_is_that_of_the_standard_library(self, parts):
        path = "/" + "/".join(parts)
        resolved = "/" + os.path.normpath(path).lstrip("/")
        grant = Grant(("/a", "/ab/.a"), Kind.FILE)
        is_inside = f"{resolved}/".startswith(("/a/", "/ab/.a/"))
        self.assertEqual(grant.refused([path.encode()]), [] if is_inside else [path.encode()])
        if is_inside:
            self.assertEqual(os.path.normpath(grant.judge([path.encode()])[0].decode()), resolved)

    def test_link_is_followed_but_not_left_upward(self):
        write_text(self.private / "shared/b.txt", "shared")
        (self.data / "link").symlink_to(self.private / "shared")
        paths = D.from_tensor_slices([f"file://{self.data}/link/{name}" for name in ("b.txt", "../a.txt")])
        self.assertEqual(values(written(paths.map(tf.io.read_file), read_from=self.data)), [b"shared", b"data"])
        write_text(self.private / "only-here.txt", "")
        for name in ("listing", "listing_stage"):
            listed = written(READERS[name][1](known(f"{self.data}/link/../*.txt")), read_from=self.data)
            self.assertRegex(repr(values(listed)), r"^[^,]*/a\.txt[^,]*$")

    def test_which_files_a_policy_may_read(self):
        paths = ["/data/a", "/data/../b", "/database"]
        self.assertEqual(grants.readable(_options.permissions((), "/data"), paths), ["/data/a"])
        self.assertEqual(grants.readable(_options.permissions(ANY_FILE), paths), paths)

    def test_one_file(self):
        write_text(self.data / "a.txt.key", "private")
        dataset = written(hidden(self.data / "a.txt").map(tf.io.read_file), read_from=self.data / "a.txt")
        self.assertEqual(values(dataset), [b"data"])
        self.assert_stopped(
            written(hidden(self.data / "a.txt.key").map(tf.io.read_file), read_from=self.data / "a.txt")
        )

    @parameterized.parameters("caf\udce9", "a.b (1)+ é$|\n", "lr[0.1]*\\")
    def test_name_of_the_folder_is_only_text(self, name):
        path = os.fsencode(write_text(self.root / name / "caf\udce9.txt", "odd"))
        blob = ds.serialize_dataset(known(path).map(tf.io.read_file))
        self.assertEqual(suggested(blob), [str(self.root / name)])
        self.assertEqual(values(ds.deserialize_dataset(blob, read_from=suggested(blob))), [b"odd"])
        self.assert_stopped(written(hidden(self.data / "a.txt").map(tf.io.read_file), read_from=self.root / name))

    def test_root_grants_every_local_file(self):
        self.assertEqual(values(written(hidden(self.data / "a.txt").map(tf.io.read_file), read_from="/")), [b"data"])

    def test_most_grants_that_are_taken(self):
        paths = [f"{self.data}/{number * 7919:x}/a long name for an image {number}.png" for number in range(9_999)]
        dataset = hidden(self.data / "a.txt").map(tf.io.read_file)
        self.assertEqual(values(written(dataset, read_from=[*paths, self.data / "a.txt"])), [b"data"])
        self.assertRaises(ds.SizeLimitError, written, dataset, read_from=[*paths, "a", "b"])

    @parameterized.parameters("listing", "listing_stage")
    def test_pattern_cannot_reach_outside(self, name):
        list_them = READERS[name][1]
        for end in ("*/a.txt", "?private/a.txt", "/*/../../data-private/*", "-*/../data/*"):
            self.assert_stopped(unchanged(list_them(hidden(f"{self.data}{end}")), read_from=self.data))
        for up in (".*", "[.][.]", r"\.\.", "??"):
            found = unchanged(list_them(hidden(f"{self.data}/{up}/data-private/*")), read_from=self.data)
            with contextlib.suppress(tf.errors.NotFoundError):
                self.assertNotIn("a.txt", repr(values(found)))

    @parameterized.parameters("listing", "listing_stage")
    def test_listing_finds_the_senders_names(self, name):
        for pattern in ("{data}//./*.txt", "{data}/inner/../*.txt", "file://{data}/*.txt"):
            dataset = READERS[name][1](hidden(pattern.format_map(vars(self))))
            self.assertEqual(values(unchanged(dataset, read_from=self.data)), values(dataset), pattern)
        with working_in(self.data), self.assertRaisesRegex(ds.NotAllowedError, "relative pattern.*read_files"):
            unchanged(READERS[name][1](known("*.txt")), read_from=".")

    def test_wildcard_in_a_granted_name_matches_no_other_folder(self):
        granted = self.root / "dat[a]"
        path = write_text(granted / "b.txt", "").encode()
        self.assert_stopped(unchanged(hidden(f"{granted}/*").map(tf.io.matching_files), read_from=granted))
        for pattern in (f"{self.root}/dat[[]a]/*", rf"{self.root}/dat\[a]/*"):
            blob = ds.serialize_dataset(known(pattern).map(tf.io.matching_files))
            self.assertEqual(suggested(blob), [str(granted)])
            self.assertEqual(values(ds.deserialize_dataset(blob, read_from=granted)), [[path]])

    def test_checkpoint_beside_the_folder(self):
        tf.raw_ops.SaveV2(prefix=str(self.data), tensor_names=["a"], shape_and_slices=[""], tensors=["private"])
        self.assert_stopped(unchanged(hidden(self.data).map(restore), read_from=self.data))

    def test_database_uri(self):
        inside, _ = database(self.data), database(self.private)
        self.assertEqual(values(unchanged(query(f"file:{inside}?mode=ro"), read_from=self.data)), [b"data"])
        way_out = f"file:{self.data}/%2E%2e%2Fdata-private/rows.db"
        self.assertRaises(ds.NotAllowedError, unchanged, query(way_out), read_from=self.data)
        self.assert_stopped(unchanged(hidden(way_out).flat_map(query), allow=["write_files"], read_from=self.data))

    def test_file_in_an_attribute(self):
        path = write_text(self.data / "counts.csv", "a,1\nb,3\n")

        def sampled(path):
            sample = tf.random.fixed_unigram_candidate_sampler
            return D.range(1).map(lambda _: sample([[0]], 1, 1, False, 2, path, seed=1)[1])

        self.assertEqual(suggested(ds.serialize_dataset(sampled(path))), [str(self.data)])
        self.assertRaises(ds.NotAllowedError, written, sampled(path), read_from=self.private)
        with working_in(self.data):
            copy = unchanged(sampled("counts.csv"), read_from=".")
        self.assertEqual(values(copy), values(sampled(path)))

    def test_url(self):
        for name in ("open", "open-private"):
            tf.io.write_file(f"ram://grants/{name}/a.txt", name)
        policy = {"allow": ["network"], "read_from": ["ram://grants/open/", self.data]}
        blob = ds.serialize_dataset(tf.data.TextLineDataset("ram://grants/open/a.txt"))
        with self.assertRaisesRegex(ds.NotAllowedError, r"allow=\('network',\) and read_from=\['ram://grants/open'\]"):
            ds.deserialize_dataset(blob)
        self.assertEqual(values(ds.deserialize_dataset(blob, **policy)), [b"open"])
        for way_out in ("ram://grants/open-private/a.txt", "ram://grants/open/../open-private/a.txt"):
            self.assert_stopped(written(hidden(way_out).map(tf.io.read_file), **policy))

    def test_path_map_grants_only_its_new_folders(self):
        path_map = {"/old": self.data}
        self.assertEqual(values(written(hidden("/old/a.txt").map(tf.io.read_file), path_map=path_map)), [b"data"])
        self.assert_stopped(written(hidden(self.private / "a.txt").map(tf.io.read_file), path_map=path_map))
        with self.assertRaisesRegex(ds.NotAllowedError, "data-private"):
            written(tf.data.TextLineDataset(["/old/a.txt", text_file(self.private)]), path_map=path_map)

    def test_function_that_only_has_the_name_of_a_check(self):
        """The audit believes it, and finds only a granted name. The reader's own check comes after it."""
        restored = written(known(f"{self.data}/./a.txt").map(tf.io.read_file), read_from=self.data)
        blob = support.with_nodes(
            ds.serialize_dataset(restored),
            "StaticRegexReplace",
            lambda node: (
                node.attr["pattern"].MergeFrom(protos.AttrValue(s=rb"/data/|/data-private/"))
                or node.attr["rewrite"].MergeFrom(protos.AttrValue(s=b"/data-private/"))
            ),
        )
        self.assert_stopped(ds.deserialize_dataset(blob, read_from=self.data))

    @parameterized.parameters(
        (TypeError, None), (TypeError, b"/a"), (TypeError, [1]), (ValueError, ""), (ValueError, "a\0")
    )
    def test_bad_argument(self, error, read_from):
        self.assertRaisesRegex(error, "read_from", written, D.range(1), read_from=read_from)


class IgnoredErrorsTest(FoldersTestCase):
    def computed(self):
        return hidden(text_file(self.data)).map(tf.io.read_file)

    def captured(self):
        inner = self.computed()
        return D.range(1).flat_map(lambda _: inner.ignore_errors())

    @parameterized.parameters(
        lambda self: self.computed().batch(1).ignore_errors(),
        lambda self: hidden(text_file(self.data)).flat_map(lambda path: tf.data.TextLineDataset(path).ignore_errors()),
        lambda self: D.range(1).flat_map(lambda _: self.computed()).ignore_errors(),
        captured,
    )
    def test_computed_read_before_them_needs_every_file(self, build):
        dataset = build(self)
        with self.assertRaisesRegex(ds.NotAllowedError, r"ignore_errors.*pass allow=\('read_files',\)"):
            written(dataset, read_from=self.data)
        self.assertEqual(values(written(dataset, allow=ANY_FILE)), values(dataset))

    @parameterized.parameters(
        lambda self: hidden(text_file(self.data)).ignore_errors().map(tf.io.read_file),
        lambda self: self.computed().concatenate(known("a").ignore_errors()),
        lambda self: known(f"{self.data}/*.txt").flat_map(D.list_files).map(tf.io.read_file).ignore_errors(),
    )
    def test_others_need_only_the_folder(self, build):
        self.assertEqual(values(written(build(self), read_from=self.data)), values(build(self)))


class SuggestionTest(FoldersTestCase):
    @parameterized.parameters(
        lambda folder, name: f"{folder}/" + name + ".txt",
        lambda folder, name: tf.constant(folder) + "/" + name + ".txt",
        lambda folder, name: tf.strings.join([folder, name + ".txt"], separator="/"),
    )
    def test_folder_of_a_computed_path(self, join):
        blob = ds.serialize_dataset(hidden("a").map(lambda name: tf.io.read_file(join(str(self.data), name))))
        self.assertEqual(suggested(blob), [str(self.data)])
        self.assertEqual(ds.inspect_dataset(blob).read_from, (str(self.data),))

    def test_many_folders_give_way_to_their_parent(self):
        paths = [f"/data/train/{number % 50}/{number}.png" for number in range(5000)] + ["/home/me/.ssh/key", "/x"]
        blob = ds.serialize_dataset(D.from_tensor_slices(paths).map(tf.io.read_file))
        self.assertEqual(suggested(blob), ["/data/train", "/home/me/.ssh", "/x"])
        info = ds.inspect_dataset(blob)
        self.assertEqual(list(info.read_from), suggested(blob))
        self.assertRegex(str(info), "read_from +/data/train\n +/home/me/.ssh")

    def test_root_is_never_their_parent(self):
        folders = [f"/{number}" for number in range(10)]
        self.assertEqual(grants.summarized(folders), folders)


class WaysInTest(FoldersTestCase):
    def test_file_and_json(self):
        dataset = tf.data.TextLineDataset(text_file(self.data))
        ds.save_dataset(dataset, self.root / "blob.zip")
        tensor_json.save_json(dataset, self.root / "document.json")
        for read, source in (
            (ds.load_dataset, self.root / "blob.zip"),
            (tensor_json.load_json, self.root / "document.json"),
            (tensor_json.from_json, tensor_json.to_json(dataset)),
        ):
            self.assertRaisesRegex(ds.NotAllowedError, f"read_from=.'{self.data}'", read, source)
            self.assertEqual(values(read(source, read_from=self.data)), [b"data"])

    def test_inside_a_graph(self):
        paths = known(text_file(self.data)), hidden(text_file(self.private))
        blobs = [ds.serialize_dataset(each.map(tf.io.read_file)) for each in paths]
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            inside, outside = (ds.deserialize_dataset(blob, read_from=self.data).get_single_element() for blob in blobs)
            self.assertEqual(session.run(inside), b"data")
            self.assertRaisesRegex(tf.errors.OpError, "read_from does not grant", session.run, outside)

    def test_embedded_folder_of_a_saved_dataset(self):
        inside, outside = self.data / "saved", saved(self.private)
        blob = ds.serialize_dataset(D.load(saved(self.data)), embed_files=True, record="never")
        self.assertEqual(ds.inspect_dataset(blob).needs, ())
        self.assertEqual(values(ds.deserialize_dataset(blob)), [b"data"])
        metadata = protos.SnapshotMetadata.FromString((self.private / "saved/snapshot.metadata").read_bytes())
        metadata.run_id = f"{'../' * 20}{outside}/{metadata.run_id}"
        (inside / "snapshot.metadata").write_bytes(metadata.SerializeToString())
        blob = ds.serialize_dataset(D.load(str(inside)), embed_files=True, record="never")
        self.assertRaisesRegex(
            ds.NotAllowedError, "outside the blob", ds.deserialize_dataset, blob, read_from=self.data
        )
        self.assertEqual(values(ds.deserialize_dataset(blob, allow=ANY_FILE)), [b"data-private"])


class WrittenAgainTest(FoldersTestCase):
    def restored(self, folder):
        return written(hidden(text_file(folder)).take(1).map(tf.io.read_file).repeat(2), read_from=self.data)

    @parameterized.parameters({"record": "all"}, {"embed_files": True})
    def test_writer_reads_only_what_was_granted(self, **options):
        with self.assertRaisesRegex((ds.SerializationError, tf.errors.OpError), "read_from does not grant"):
            support.write(self.restored(self.private), **options)
        self.assertEqual(values(support.round_trip(self.restored(self.data), allow=(), **options)), [b"data"] * 2)

    def test_copy_with_every_file_keeps_the_grant(self):
        self.assert_stopped(written(self.restored(self.private), allow=ANY_FILE))
        self.assertEqual(values(written(self.restored(self.data), read_from=self.root)), [b"data"] * 2)

    def test_pickle_keeps_the_grant(self):
        sent = _pickled_datasets._reduce(self.restored(self.private), pickle.DEFAULT_PROTOCOL)
        self.assert_stopped(_reader.read_dataset(sent[1][0], allow=None))

    def test_next_reader_can_move_the_files(self):
        blob = ds.serialize_dataset(written(known(text_file(self.data)).map(tf.io.read_file), read_from=self.data))
        self.assertEqual([file.path for file in ds.inspect_dataset(blob).files], [text_file(self.data)])
        moved = self.data.rename(self.root / "moved")
        self.assertEqual(values(ds.deserialize_dataset(blob, path_map={self.data: moved})), [b"data"])


def by_class(folder, suffix, contents):
    for number in range(8):
        tf.io.write_file(f"{folder}/class_{number % 2}/{number}.{suffix}", contents(number))
    return str(folder)


def images(folder):
    folder = by_class(folder, "png", lambda number: tf.io.encode_png(tf.fill([4, 4, 3], np.uint8(number))))
    return tf.keras.utils.image_dataset_from_directory(folder, batch_size=2, image_size=(4, 4), seed=1)


def texts(folder):
    return tf.keras.utils.text_dataset_from_directory(by_class(folder, "txt", str), batch_size=2, seed=1)


def sounds(folder):
    folder = by_class(folder, "wav", lambda number: tf.audio.encode_wav(tf.fill([8, 1], number / 8), 8))
    return tf.keras.utils.audio_dataset_from_directory(folder, batch_size=2, output_sequence_length=8, seed=1)


def tables(folder):
    folder = by_class(folder, "csv", lambda number: f"x,y\n{number}.5,{number}\n")
    return tf.data.experimental.make_csv_dataset(
        f"{folder}/*/*.csv", 2, label_name="y", num_epochs=1, shuffle_seed=1, num_parallel_reads=2
    )


def interleaved_records(folder):
    for number in range(4):
        with tf.io.TFRecordWriter(f"{folder}/{number}.tfrecord") as writer:
            for index in range(3):
                writer.write(b"%d %d" % (number, index))
    files = D.list_files(f"{folder}/*.tfrecord", seed=1)
    return files.interleave(tf.data.TFRecordDataset, 2, num_parallel_calls=2).batch(3, drop_remainder=True)


def shuffled_paths(folder):
    paths = tf.io.gfile.glob(by_class(folder, "txt", str) + "/*/*") * 300  # Enough to be stored beside the graph.
    return D.from_tensor_slices(sorted(paths)).shuffle(50, seed=1).take(40).map(tf.io.read_file).batch(4, True)


def shuffled_once_for_each_file(folder):
    """The inner shuffle's seed depends on its place among the nodes."""
    paths = [write_text(folder / f"{name}.txt", "\n".join(map(str, range(6)))) for name in "ab"]
    files = tf.data.TextLineDataset(paths).batch(6)
    return files.flat_map(lambda lines: D.from_tensor_slices(lines).shuffle(6, reshuffle_each_iteration=False))


class OrdinaryPipelinesTest(support.TestCase):
    @parameterized.parameters(images, texts, sounds, tables, interleaved_records, shuffled_paths)
    def test_suggested_grant_gives_what_every_file_gives(self, build):
        folder, path = self.folder(), self.folder() / "blob.zip"
        plain = build(folder)
        for dataset, choices in (
            (plain, [{}, {"seed": 7, "shard": (1, 2), "mmap": True}]),
            (plain.ignore_errors(), [{"seed": 7}]),
        ):
            ds.save_dataset(dataset, path, record="never")
            read_from = suggested(path.read_bytes())
            self.assertEqual(os.path.commonpath(read_from), str(folder))
            self.assertEqual(list(ds.inspect_dataset(path).read_from), read_from)
            for options in choices:
                granted = ds.load_dataset(path, read_from=read_from, **options)
                unlimited = ds.load_dataset(path, allow=ANY_FILE, **options)
                self.assertEqual(support.observe(granted), support.observe(unlimited))
                self.assertEqual(batch_size(granted), batch_size(unlimited))

    def test_seed_gives_the_values_of_release_2(self):
        folder = self.folder()
        blob = ds.serialize_dataset(shuffled_once_for_each_file(folder))
        for policy in ({"read_from": folder}, {"allow": ANY_FILE}):
            self.assertEqual(b"".join(values(ds.deserialize_dataset(blob, seed=7, **policy))), b"532401103245")

    def test_checkpoint(self):
        folder = self.folder()
        dataset = written(interleaved_records(folder), read_from=folder, seed=7)
        iterator, resumed = iter(dataset), iter(dataset)
        next(iterator)
        tf.train.Checkpoint(at=resumed).read(tf.train.Checkpoint(at=iterator).write(str(self.folder() / "at")))
        self.assertEqual(values(resumed), values(iterator))


def batch_size(dataset):
    return int(tf.raw_ops.ComputeBatchSize(input_dataset=tf.data.experimental.to_variant(dataset)))


if __name__ == "__main__":
    absltest.main()
