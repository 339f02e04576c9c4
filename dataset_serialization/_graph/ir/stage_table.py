"""What each kind of stage does. Every analysis and rewrite takes its facts about stages from this table.

TensorFlow has several ops for most stages, such as `BatchDataset` and `BatchDatasetV2`. A row names them all, and is
the set of those ops, so `node.op in stage_table.MAP` asks whether a node is a `map`. The sets at the end of the
file are derived from the rows.

To teach the package a stage, add its row. A stage without one is in none of the sets, which is the cautious answer to
every question: nothing moves past it, its size is unknown, and its output may depend on all of its inputs.

The rewrite for `seed` reads these facts too. If a new fact changes a value in `testdata/seeds-*`, or gives a stage one
of `OPENS_ONCE`, `READS_TO_END` or `CALLS_PER_ELEMENT`, it needs a new version of the rules in `keys.py`.
"""

import enum
import re


class Gives(enum.Enum):
    """How a stage's elements follow from those of its inputs."""

    OWN = "It is a source."
    ONE_EACH = "Its n-th element comes from its input's n-th."
    REORDERED = "It gives each element once, in another order."
    REPEATED = "It gives its input several times."
    SOME_BY_POSITION = "It leaves out elements, and which ones depends on their order."
    SOME_BY_VALUE = "It leaves out elements, whatever their order."
    BATCHES = "It stacks a fixed number of consecutive elements. Only the last batch may be short."
    ROWS = "It takes batches apart."
    FLATTENED = "It gives the elements of the datasets that its function returns."
    GROUPS = "It groups elements by a key."
    WINDOWS = "It gives runs of consecutive elements as datasets."
    ZIPPED = "It gives the n-th elements of all its inputs together."
    CONCATENATED = "It gives one input after the other."
    MIXED = "Its first input says from which of the others each element comes."
    ANYTHING = "Nothing is known."


class Fact(enum.Flag):
    """Further things that hold for a kind of stage."""

    NONE = 0
    UNCHANGED = enum.auto()  # Each element that it gives is an element of an input, as it was.
    CALLS_PER_ELEMENT = enum.auto()  # It calls one function, once for each element of its input.
    OPENS_ONCE = enum.auto()  # A new iterator opens each input at once, and never again.
    READS_TO_END = enum.auto()  # A whole pass over it reads the whole of its input.
    MAY_STOP_EARLY = enum.auto()  # It may end, and leave the rest of an input unread.
    ONLY_TUNES = enum.auto()  # It only changes how its input is computed.
    ONLY_CHOOSES = enum.auto()  # It never looks at an element, so it does the same to row numbers as to rows.
    STORES = enum.auto()  # It keeps its input's elements from one pass for the next.
    UNSIZED = enum.auto()  # Over a finite input, TensorFlow never knows its cardinality.
    SHOWS_BATCH_SIZE = enum.auto()  # Keras and tf.distribute find the batch size in it, or look through it.
    REMOVED_IF_IDLE = enum.auto()  # tf.data's optimizer drops it where it does nothing, as in `skip(0)`.
    GIVES_STRINGS = enum.auto()  # Its elements are single strings, although its node does not declare that.


class Kind(frozenset[str]):
    """A row of the table, and the set of the ops that implement it.

    Attributes:
        name: the name by which users know the stage.
        op: the op with which this package builds such a stage.
    """

    name: str
    op: str
    gives: Gives
    facts: Fact


KINDS: dict[str, Kind] = {}  # By op.


def _row(name: str, ops: str, gives: Gives, facts: Fact = Fact.NONE) -> Kind:
    """Adds a row. In `ops`, "Dataset" is left out before the version, and the first op is the one to build with."""
    spelt = [re.sub(r"(V\d)?$", r"Dataset\1", op, count=1) for op in ops.split()]
    kind = Kind(spelt)
    kind.name, kind.op, kind.gives, kind.facts = name, spelt[0], gives, facts
    KINDS.update(dict.fromkeys(spelt, kind))
    return kind


_STREAMS = Fact.OPENS_ONCE | Fact.READS_TO_END
_CALLS = Fact.CALLS_PER_ELEMENT | _STREAMS
_TUNES = Fact.UNCHANGED | Fact.ONLY_TUNES | _STREAMS
_CHOOSES = Fact.UNCHANGED | Fact.ONLY_CHOOSES
_SHOWS, _IDLE = Fact.SHOWS_BATCH_SIZE, Fact.REMOVED_IF_IDLE
_READS_STRINGS = Fact.UNSIZED | Fact.GIVES_STRINGS

# fmt: off
RANGE = _row("range", "Range", Gives.OWN)
FROM_TENSORS = _row("from_tensors", "Tensor", Gives.OWN)
FROM_SLICES = _row("from_tensor_slices", "TensorSlice", Gives.OWN)
FROM_SPARSE_SLICES = _row("sparse_tensor_slice", "SparseTensorSlice", Gives.OWN)
FROM_LIST = _row("from_list", "List", Gives.OWN)
FROM_GENERATOR = _row("from_generator", "Generator", Gives.OWN)
RANDOM = _row("random", "RandomV2 Random ExperimentalRandom", Gives.OWN)
MATCHING_FILES = _row("matching_files", "MatchingFiles ExperimentalMatchingFiles", Gives.OWN, Fact.GIVES_STRINGS)
TEXT_LINES = _row("TextLineDataset", "TextLine", Gives.OWN, _READS_STRINGS)
TF_RECORDS = _row("TFRecordDataset", "TFRecord TFRecordV2", Gives.OWN, _READS_STRINGS)
FIXED_RECORDS = _row("FixedLengthRecordDataset", "FixedLengthRecordV2 FixedLengthRecord", Gives.OWN, _READS_STRINGS)
CSV = _row("CsvDataset", "CSVV2 CSV ExperimentalCSV", Gives.OWN, Fact.UNSIZED)
SQL = _row("SqlDataset", "Sql ExperimentalSql", Gives.OWN, Fact.UNSIZED)
LOAD = _row("load", "Load", Gives.OWN)
FROM_SERVICE = _row("data_service", "DataServiceV4 DataServiceV3 DataServiceV2 DataService", Gives.OWN)

MAP = _row("map", "Map ExperimentalMap", Gives.ONE_EACH, _CALLS | _IDLE)
PARALLEL_MAP = _row("map", "ParallelMapV2 ParallelMap", Gives.ONE_EACH, _CALLS | _IDLE)
SCAN = _row("scan", "Scan ExperimentalScan", Gives.ONE_EACH, _CALLS)
PARSE_EXAMPLE = _row("parse_example", "ParseExampleV2 ParseExample ExperimentalParseExample", Gives.ONE_EACH)
CACHE = _row("cache", "CacheV2 Cache", Gives.ONE_EACH, Fact.UNCHANGED | Fact.STORES | _SHOWS)
SNAPSHOT = _row("snapshot", "SnapshotV2 Snapshot", Gives.ANYTHING, Fact.STORES)  # Its shards change the order.
ASSERT_CARDINALITY = _row("assert_cardinality", "AssertCardinality", Gives.ONE_EACH,
                          Fact.UNCHANGED | Fact.OPENS_ONCE | _SHOWS)
PREFETCH = _row("prefetch", "Prefetch", Gives.ONE_EACH, _TUNES | _SHOWS | _IDLE)
OPTIONS = _row("with_options", "Options", Gives.ONE_EACH, _TUNES | _SHOWS | Fact.ONLY_CHOOSES)
MODEL = _row("model", "Model", Gives.ONE_EACH, _TUNES | _SHOWS)
MAX_THREADS = _row("max_intra_op_parallelism", "MaxIntraOpParallelism ExperimentalMaxIntraOpParallelism",
                   Gives.ONE_EACH, _TUNES)
OWN_THREADS = _row("private_thread_pool", "PrivateThreadPool ExperimentalPrivateThreadPool", Gives.ONE_EACH, _TUNES)

SHUFFLE = _row("shuffle", "ShuffleV3 ShuffleV2 Shuffle", Gives.REORDERED, _CHOOSES | Fact.READS_TO_END | _SHOWS)
GLOBAL_SHUFFLE = _row("global_shuffle", "GlobalShuffle", Gives.REORDERED, _CHOOSES)
REPEAT = _row("repeat", "Repeat", Gives.REPEATED, _CHOOSES | _SHOWS | _IDLE)
SHUFFLE_AND_REPEAT = _row("shuffle_and_repeat", "ShuffleAndRepeatV2 ShuffleAndRepeat", Gives.REPEATED,
                          _CHOOSES | _SHOWS)

TAKE = _row("take", "Take", Gives.SOME_BY_POSITION, _CHOOSES | Fact.OPENS_ONCE | Fact.MAY_STOP_EARLY | _SHOWS | _IDLE)
SKIP = _row("skip", "Skip", Gives.SOME_BY_POSITION, _CHOOSES | _STREAMS | _SHOWS | _IDLE)
SHARD = _row("shard", "Shard", Gives.SOME_BY_POSITION, _CHOOSES | _STREAMS | _SHOWS | _IDLE)
SAMPLING = _row("sampling", "Sampling", Gives.SOME_BY_POSITION, Fact.UNCHANGED)
TAKE_WHILE = _row("take_while", "TakeWhile ExperimentalTakeWhile", Gives.SOME_BY_POSITION,
                  Fact.UNCHANGED | Fact.CALLS_PER_ELEMENT | Fact.OPENS_ONCE | Fact.MAY_STOP_EARLY | Fact.UNSIZED)
FILTER = _row("filter", "Filter", Gives.SOME_BY_VALUE, Fact.UNCHANGED | _CALLS | Fact.UNSIZED | _SHOWS)
PARALLEL_FILTER = _row("filter", "ParallelFilter", Gives.SOME_BY_VALUE,
                       Fact.UNCHANGED | Fact.CALLS_PER_ELEMENT | Fact.OPENS_ONCE | Fact.UNSIZED)
FILTER_BY_FLAG = _row("filter_by_last_component", "FilterByLastComponent", Gives.SOME_BY_VALUE)
UNIQUE = _row("unique", "Unique ExperimentalUnique", Gives.SOME_BY_VALUE, Fact.UNCHANGED | Fact.UNSIZED)
IGNORE_ERRORS = _row("ignore_errors", "IgnoreErrors ExperimentalIgnoreErrors", Gives.SOME_BY_VALUE,
                     Fact.UNCHANGED | Fact.OPENS_ONCE | Fact.UNSIZED)

BATCH = _row("batch", "BatchV2 Batch", Gives.BATCHES, _STREAMS | _SHOWS)
PARALLEL_BATCH = _row("batch", "ParallelBatch", Gives.BATCHES, _STREAMS)
PADDED_BATCH = _row("padded_batch", "PaddedBatchV2 PaddedBatch", Gives.BATCHES, _STREAMS | _SHOWS)
MAP_AND_BATCH = _row("map_and_batch", "MapAndBatch ExperimentalMapAndBatch", Gives.BATCHES, _CALLS | _SHOWS)
SPARSE_BATCH = _row("dense_to_sparse_batch", "DenseToSparseBatch ExperimentalDenseToSparseBatch", Gives.BATCHES,
                    _STREAMS)
UNBATCH = _row("unbatch", "Unbatch ExperimentalUnbatch", Gives.ROWS, _STREAMS)
REBATCH = _row("rebatch", "RebatchV2 Rebatch ExperimentalRebatch", Gives.ROWS, _STREAMS)
WINDOW = _row("window", "Window", Gives.WINDOWS, Fact.OPENS_ONCE)
GROUP_BY_WINDOW = _row("group_by_window", "GroupByWindow ExperimentalGroupByWindow", Gives.GROUPS, Fact.UNSIZED)
GROUP_BY_REDUCER = _row("group_by_reducer", "GroupByReducer ExperimentalGroupByReducer", Gives.GROUPS, Fact.UNSIZED)

FLAT_MAP = _row("flat_map", "FlatMap", Gives.FLATTENED, _CALLS | Fact.UNSIZED)
INTERLEAVE = _row("interleave", "Interleave", Gives.FLATTENED, _CALLS | Fact.UNSIZED)
PARALLEL_INTERLEAVE = _row("interleave", "ParallelInterleaveV4 ParallelInterleaveV3 ParallelInterleaveV2 "
                           "LegacyParallelInterleaveV2", Gives.FLATTENED, _CALLS | Fact.UNSIZED)
SLOPPY_INTERLEAVE = _row("interleave", "ParallelInterleave ExperimentalParallelInterleave", Gives.FLATTENED,
                         _CALLS | Fact.UNSIZED)
ZIP = _row("zip", "Zip", Gives.ZIPPED, Fact.OPENS_ONCE | Fact.MAY_STOP_EARLY | _SHOWS)
CONCATENATE = _row("concatenate", "Concatenate", Gives.CONCATENATED, Fact.UNCHANGED | Fact.READS_TO_END | _SHOWS)
CHOOSE = _row("choose_from_datasets", "DirectedInterleave ExperimentalDirectedInterleave", Gives.MIXED,
              Fact.UNCHANGED | Fact.MAY_STOP_EARLY)
# fmt: on


def giving(*ways: Gives) -> frozenset[str]:
    """Returns the ops of the stages whose elements follow from their inputs' in one of these ways."""
    return frozenset(op for op, kind in KINDS.items() if kind.gives in ways)


def having(fact: Fact) -> frozenset[str]:
    """Returns the ops of the stages for which a fact holds."""
    return frozenset(op for op, kind in KINDS.items() if fact in kind.facts)


def name_of(op: str) -> str:
    """Returns the name by which users know a stage: `flat_map` for `FlatMapDataset`."""
    if op in KINDS:
        return KINDS[op].name
    words = re.sub(r"^(Experimental|Legacy|Parallel)+|Dataset(V\d+)?$", "", op)
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", words).lower()


ONE_EACH, REPEATING, FLATTENING = giving(Gives.ONE_EACH), giving(Gives.REPEATED), giving(Gives.FLATTENED)
BATCHING, UNBATCHING, GROUPING = giving(Gives.BATCHES), giving(Gives.ROWS), giving(Gives.GROUPS)
UNCHANGED, STORING, TUNING = having(Fact.UNCHANGED), having(Fact.STORES), having(Fact.ONLY_TUNES)
CHOOSING, OPENING_ONCE = having(Fact.ONLY_CHOOSES), having(Fact.OPENS_ONCE)

MAPS = MAP | PARALLEL_MAP
PLAIN_BATCHES = BATCH | PARALLEL_BATCH
EVEN_BATCHES = BATCHING - SPARSE_BATCH  # A row of their batch is one element of their input.
FROM_CONSTANTS = FROM_TENSORS | FROM_SLICES | FROM_LIST  # Their inputs are the tensors of their elements.
READING_RECORDS = TEXT_LINES | TF_RECORDS | FIXED_RECORDS | CSV  # They read the files that they are given, in turn.
SHUFFLING = giving(Gives.REORDERED) | SHUFFLE_AND_REPEAT
TRANSPARENT = ONE_EACH & UNCHANGED  # They give each element of their input once, in order and unchanged.
PREDICATES = having(Fact.CALLS_PER_ELEMENT) & UNCHANGED  # Their function says whether an element passes.
# Older versions that behave differently: a `shuffle` with no seeds, and a `Dataset.random` that draws only once.
SHUFFLE_WITHOUT_SEEDS = "ShuffleDatasetV2"
RANDOM_ONCE = RANDOM - {RANDOM.op}

# `reduce` is no stage, since it gives a tensor. But it calls its function as `scan` does.
REDUCE = "ReduceDataset"
PER_ELEMENT = having(Fact.CALLS_PER_ELEMENT) | {REDUCE}
