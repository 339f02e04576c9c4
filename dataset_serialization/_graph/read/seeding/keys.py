"""The derivation of every seeded value. **This module is a stored format: what it computes must never change.**

A pinned round holds only a seed, and gets its batches again from the numbers that are derived here.
`docs/formats/seeds.md` describes them, and `testdata/seeds-*` guard them. To correct a wrong value, add a version of
the rules, and keep the older ones for the rounds that were pinned under them.

A random op takes two numbers. Its *key* says which element it draws for, and its *salt* says which op it is.

The sizes of stages are worked out here by rules of their own, although `sizes.py` does much the same. Keys depend on
whether a size is known, so that module could otherwise never learn anything.
"""

import dataclasses
import hashlib
from collections.abc import Sequence

import tensorflow as tf

from dataset_serialization._graph.ir import build, integers, ops
from dataset_serialization._graph.ir.integers import Int
from dataset_serialization._graph.ir.pipeline import Node, constant, copy_nodes, make, topological_order
from dataset_serialization._graph.ir.program_index import ProgramIndex

FIRST_RULES = 1
LATEST_RULES = 2  # They keep twin branches together, and splits that are cut from a seeded permutation in place.


@dataclasses.dataclass(frozen=True)
class Rules:
    """Chooses among the derivations.

    Attributes:
        version: from `FIRST_RULES` to `LATEST_RULES`.
        for_client: whether the pipeline is a store's client, whose values do not depend on the size of its source.
    """

    version: int = LATEST_RULES
    for_client: bool = False


def salt(*parts: object) -> int:
    """Returns a positive number that depends on nothing but `parts`, in any process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1 | 1


def pair(one: Int, other: Int) -> Node:
    """Returns two numbers as the seed of a stateless random op."""
    return make("Pack", [integers.node_of(one), integers.node_of(other)], N=2, T=tf.int64)


def random_bits(seed: Node, shape: list[int], dtype: tf.DType = tf.int64) -> Node:
    """Returns uniform random integers that depend only on `seed`, which is a `pair`."""
    inputs = [constant(shape, tf.int32), seed]
    return make("StatelessRandomUniformFullInt", inputs, dtype=dtype, T=tf.int32, Tseed=tf.int64)


def mix(one: Int, other: Int) -> Node:
    """Returns a hash of two numbers."""
    return random_bits(pair(one, other), [])


def key_of(seed: int) -> int:
    """Returns the int64 that stands for a user's seed, which may be of any size."""
    return salt("seed", seed)


PASS_SALT = salt("pass")  # With the seed, it starts the series from which each pass draws one number.
_ELEMENT_SALT, _LOOP_SALT = salt("element"), salt("loop")
# Steps that keep apart the numbers of epochs, and the keys of elements, where their count is not known.
_EPOCH_STEP, _KEY_STEP = salt("epochs"), salt("keys")
_MOST_KEYS = 2**62


@dataclasses.dataclass(frozen=True)
class Context:
    """Says which pass and which epoch a stage is built for, and so which keys it gets.

    Attributes:
        once: the key of whatever draws once: the user's seed, or in a function the key of its call.
        seed: what the keys of passes are drawn from.
        base: the key of this pass. It is None for a stage that is built once, and opened once in each pass.
        shared: the one key that all twins which count their own draws get, however deep in functions they lie.
        epoch: how often the `repeat` stages after this one have opened it in this pass.
        counts_calls: whether an element's epoch and position tell how often the sender had called the stage's function.
        is_repeated: whether a `repeat` follows.
        by_index: whether a later stage reads the elements by their index.
        worker: what is added to the keys of the stages after the cut of `shard_by="source"`, and otherwise 0.
    """

    once: Int
    seed: Int
    base: Int | None = None
    shared: Int | None = None
    epoch: Int = 0
    counts_calls: bool = False
    is_repeated: bool = False
    by_index: bool = False
    worker: int = 0

    @classmethod
    def of_call(cls, key: Int, shared: Int | None) -> "Context":
        """Returns the context inside a function. Neighbouring calls have neighbouring keys, so it takes a hash."""
        base = mix(key, _ELEMENT_SALT)
        return cls(key, base, base, shared)

    def with_(self, **changes: object) -> "Context":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def own(self, key: Int) -> Int:
        """Returns a key that differs between workers, if their stages do."""
        return integers.add(key, self.worker)

    def key_of_pass(self, draw: Node) -> Node:
        """Returns the key of the pass that drew this number."""
        return mix(self.seed, draw)

    def first_key(self, size: int | None = None) -> Int:
        """Returns the key of this epoch's first element.

        With a size, keys go on from one epoch to the next, so a `map` agrees with one that follows the `repeat`.
        """
        assert self.base is not None
        return integers.add(self.own(self.base), integers.multiply(self.epoch, _KEY_STEP if size is None else size))

    def in_epoch(self, epoch: Int, count: int | None) -> "Context":
        """Returns the context of the input of a `repeat(count)`, in one of its epochs."""
        is_finite = count is not None and count >= 0
        earlier = integers.multiply(self.epoch, count if count and is_finite else _EPOCH_STEP)
        counts_calls = self.counts_calls and (is_finite or not self.is_repeated)
        return self.with_(epoch=integers.add(epoch, earlier), is_repeated=True, counts_calls=counts_calls)

    def same_in_every_pass(self) -> "Context":
        """Returns the context of the input of a cache."""
        return Context(self.once, self.once, mix(self.once, _ELEMENT_SALT), self.shared, worker=self.worker)


def counted_from(first_key: Int) -> Int:
    """Returns the key of the first element, in a range from which the count cannot overflow."""
    return integers.remainder(first_key, _MOST_KEYS)


def inner_key(key: Int) -> Node:
    """Returns the key for what is built once from `key`, and counts on from there by itself."""
    return mix(key, 0)


def first_key_of_loop(key: Int) -> Node:
    """Returns the key of a loop's first iteration. Each later one has the next number."""
    return mix(key, _LOOP_SALT)


def self_counted_key(shared: Int, op_salt: int) -> Node:
    """Returns a key that depends on how often the op has run in this pass, as the sender's seeded op did."""
    bounds = [constant([], tf.int32), integers.node_of(0), integers.node_of(_MOST_KEYS)]
    return mix(shared, make("RandomUniformInt", bounds, seed=op_salt, seed2=op_salt, T=tf.int32, Tout=tf.int64))


def seed_of_op(key: Int, op_salt: int, size: Int = 0) -> Node:
    """Returns the seed of an op that draws `size` values. Ops with one salt agree only if they draw equally many."""
    return pair(key, integers.add(op_salt, size))


def in_32_bits(seed: Node) -> Node:
    """Returns a `pair` as two int32, which is all that XLA takes. The key's upper half goes into the salt."""
    key = make("Sum", [make("Mul", [seed, pair(1, 0)], T=tf.int64), constant(0, tf.int32)], T=tf.int64, Tidx=tf.int32)
    upper = integers.multiply(integers.divide(key, 2**32), _KEY_STEP)
    return make("Cast", [make("AddV2", [seed, pair(0, upper)], T=tf.int64)], SrcT=tf.int64, DstT=tf.int32)


def salt_of_worker(index: int) -> int:
    """Returns the `Context.worker` of the worker with this index."""
    return salt("worker", index)


def salt_of_unseeded(serial: int) -> int:
    """Returns the salt of the op or reshuffle without seeds that the rewrite meets as number `serial`."""
    return salt("unseeded", serial)


def salt_of_seeded_op(seeds: tuple[int | None, int | None]) -> int:
    """Returns the salt of an op with these seeds, which its twins share."""
    return salt(seeds)


def salt_of_reshuffle(seeds: tuple[int | None, int | None], use: int) -> int:
    """Returns the salt of a seeded reshuffle. Branches over one take turns at its epochs, so each `use` has its own."""
    return salt(seeds, use)


def salt_of_state(first_value: tuple[int, ...], earlier_changes: int) -> int:
    """Returns the salt of an op on the variable of a `tf.random.Generator` or of a Keras layer."""
    return salt(first_value, earlier_changes)


def salt_of_single_draw(stage: Node, program: ProgramIndex, rules: Rules) -> int:
    """Returns the salt of a stage without seeds that draws once. It follows from the stage's place among the nodes.

    The load policy adds nodes. The checks of `read_from` never count. A client's other checks differ between `cohort`
    and `round`, so from version 2 on, only stages with seeds count in a client that opens files.
    """
    counted = [node for node in program.nodes if not _is_check_of_grant(node, program)]
    if rules.for_client and rules.version >= 2 and any(node.op in ops.PATH_INPUTS for node in counted):
        counted = [node for node in counted if node.is_stage and node.input("seed2")]
    return salt("once", counted.index(stage))


def _is_check_of_grant(node: Node, program: ProgramIndex) -> bool:
    return any(name.startswith("confined_path") for name in (node.op, program.owners.get(node, "")))


def without_sizes_of_sources(root: Node) -> Node:
    """Returns a copy in which `range` and `from_tensor_slices` show no size.

    One function builds all the clients of a store, so it cannot know their sizes. This way a client gives the same
    values in whatever form it is stored. The added nodes count in `salt_of_single_draw`.
    """
    root = copy_nodes(root)
    for node in topological_order([root]):
        position = {"TensorSliceDataset": 0, "RangeDataset": 1}.get(node.op)
        if position is not None and (size := node.inputs[position]).op == "Const":
            node.inputs[position] = make("Identity", [size], T=tf.as_dtype(size.dtype))
    return root


def _ops(names: str) -> frozenset[str]:
    """Returns the ops with these names, in which a `*` stands for "Dataset"."""
    return frozenset(names.replace("*", "Dataset").split())


_INFINITE, _UNKNOWN = -1, -2
_ENDLESS = _ops("Random* Random*V2 ExperimentalRandom*")
_NEVER_SIZED = _ops(
    """CSV* CSV*V2 ExperimentalCSV* Filter* ParallelFilter* TakeWhile* ExperimentalTakeWhile* FlatMap* Interleave*
    ParallelInterleave* ParallelInterleave*V2 ParallelInterleave*V3 ParallelInterleave*V4 LegacyParallelInterleave*V2
    ExperimentalParallelInterleave* GroupByReducer* ExperimentalGroupByReducer* GroupByWindow* Sql* ExperimentalSql*
    ExperimentalGroupByWindow* IgnoreErrors* ExperimentalIgnoreErrors* FixedLengthRecord* FixedLengthRecord*V2 TextLine*
    TFRecord* TFRecord*V2 Unique* ExperimentalUnique*"""
)
_KEEPING_SIZE = _ops(
    """Cache* Cache*V2 MaxIntraOpParallelism* Model* Options* Prefetch* PrivateThreadPool* Shuffle* Shuffle*V2
    Shuffle*V3 GlobalShuffle* ParseExample* ParseExample*V2 ExperimentalParseExample*"""
)
_MAPPING = _ops("Map* ExperimentalMap* ParallelMap* ParallelMap*V2 Scan* ExperimentalScan*")
_MAPPING_AND_BATCHING = _ops("MapAndBatch* ExperimentalMapAndBatch*")
_BATCHING = _ops("Batch* Batch*V2 ParallelBatch* PaddedBatch* PaddedBatch*V2") | _MAPPING_AND_BATCHING
_REPEATING = _ops("Repeat* ShuffleAndRepeat* ShuffleAndRepeat*V2")


class EpochSizes:
    """The sizes by which keys step from one epoch to the next."""

    def __init__(self) -> None:
        self._sizes: dict[Node, int | None] = {}
        self._doubtful: set[Node] = set()

    def of(self, stage: Node) -> int | None:
        """Returns the number of the stage's elements, if these rules show it to be finite."""
        for node in topological_order([stage], lambda node: node in self._sizes):
            if node not in self._sizes:
                sources = build.dataset_inputs(node)
                sizes = [self._sizes[source] for source in sources]
                self._sizes[node] = _size(node, sizes)
                may_be_empty = node.op in _REPEATING and sizes[0] in (None, _UNKNOWN)
                if may_be_empty or not self._doubtful.isdisjoint(sources):
                    self._doubtful.add(node)
        size = self._sizes[stage]
        return None if size is None or size < 0 or stage in self._doubtful else size


def _size(stage: Node, sources: Sequence[int | None]) -> int | None:
    """Returns a stage's cardinality from those of its inputs, or None if these rules do not cover it."""
    op, sizes = stage.op, [size for size in sources if size is not None]
    if op in _ENDLESS or op in _NEVER_SIZED:
        return _INFINITE if op in _ENDLESS else _UNKNOWN
    if op == "AssertCardinalityDataset":
        return integers.known(stage.inputs[1])
    if not sources or len(sizes) < len(sources):
        return None if sources else _size_of_source(stage)
    if op in _KEEPING_SIZE or op in _MAPPING:
        return sizes[0] if op in _KEEPING_SIZE or stage.attr("preserve_cardinality").b else _UNKNOWN
    if op == "ZipDataset":
        return _UNKNOWN if _UNKNOWN in sizes else min((size for size in sizes if size >= 0), default=_INFINITE)
    if op == "ConcatenateDataset":
        return _INFINITE if _INFINITE in sizes else _UNKNOWN if _UNKNOWN in sizes else sum(sizes)
    return _size_of_batches(stage, sizes[0]) if op in _BATCHING else _size_by_count(stage, sizes[0])


def _size_of_source(stage: Node) -> int | None:
    if stage.op == "TensorSliceDataset" and stage.inputs and (first := stage.inputs[0]).op == "Const":
        shape = [one.size for one in first.attr("value").tensor.tensor_shape.dim]
        return next(iter(shape if first.value is None else first.value.shape), None)
    if stage.op == "RangeDataset":
        start, stop, step = map(integers.known, stage.inputs)
        if start is not None and stop is not None and step and abs(stop) < integers.MAX:
            return max(0, -((start - stop) // step))
    return 1 if stage.op == "TensorDataset" else None


def _size_of_batches(stage: Node, size: int) -> int | None:
    each, drops = build.batch_size(stage), build.drops_remainder(stage)
    if each is None or drops is None:
        return None
    if stage.op in _MAPPING_AND_BATCHING and not stage.attr("preserve_cardinality").b:
        return _UNKNOWN
    return size if size < 0 else size // each if drops else -(-size // each)


def _size_by_count(stage: Node, size: int) -> int | None:
    """Returns the cardinality of a `repeat`, `take`, `skip` or `shard` over `size` elements."""
    op = stage.op
    argument = stage.input("num_shards") if op == "ShardDataset" else stage.input("count")
    if argument is None or (count := integers.known(argument)) is None:
        return None
    if op in _REPEATING:
        if size == 0 or count <= 0:
            return 0 if 0 in (size, count) else _INFINITE if count == _INFINITE else None
        return size if size < 0 else size * count if size * count <= integers.MAX else None
    if op == "TakeDataset" and count >= _INFINITE:
        return size if size == _UNKNOWN or count == _INFINITE else count if size == _INFINITE else min(size, count)
    if op == "SkipDataset":
        return size if size < 0 else 0 if count < 0 else max(0, size - count)
    if op == "ShardDataset" and count > 0 and (index := integers.known(stage.inputs[2])) is not None:
        return size if size < 0 else size // count + (index < size % count)
    return None
