"""What a step of a random pipeline is, and what it is made from."""

import dataclasses
import enum
import tempfile
from collections.abc import Callable

import tensorflow as tf

from tests import support
from tests.differential.leaves import KINDS, as_written, number
from tests.support import D


class Trait(enum.Flag):
    NONE = 0
    PYTHON = enum.auto()  # It has to be recorded.
    EPOCHS = enum.auto()  # It is seeded, and each new iterator gives other values.
    RANDOM = enum.auto()  # It draws random numbers, which may be the same on each pass.
    UNSEEDED = enum.auto()  # It draws once, and another build of it draws other values.
    FAILS = enum.auto()
    ENDLESS = enum.auto()
    KEEPS = enum.auto()  # It holds the elements of its first whole pass.
    REOPENS = enum.auto()  # It makes several passes over an input.
    OPAQUE = enum.auto()
    FRESH = enum.auto()  # It has no seed, and draws anew on each pass.
    FRESH_ORDER = enum.auto()  # Those draws decide the order of its elements.
    SEEDED_OP = enum.auto()  # One of its functions has a random op with a seed, which another step's may share.
    RESOURCES = enum.auto()  # It reads a table or a variable.
    COUNTS = enum.auto()  # It keeps count of its draws in a variable.
    FILES = enum.auto()
    MIXES = enum.auto()  # It takes each element from one of several inputs.
    CAPTURES = enum.auto()  # Its function reads the first elements of another dataset.


EPOCHS = Trait.EPOCHS | Trait.RANDOM
UNSEEDED = Trait.UNSEEDED | Trait.RANDOM
FRESH = Trait.FRESH | Trait.RANDOM


@dataclasses.dataclass
class Given:
    """What a step is made from: two earlier datasets, a count from 1 to 5, a kind of leaf and a scratch folder."""

    a: D
    b: D
    n: int
    kind: str
    folder: str

    @property
    def numbers(self):
        return numbers(self.a)

    @property
    def other_numbers(self):
        return numbers(self.b)

    @property
    def leaf(self):
        return as_written(lambda *element: KINDS[self.kind](number(element)))

    @property
    def leaves(self):
        return [KINDS[self.kind](tf.constant(n * self.n, tf.int64)) for n in range(6)]

    @property
    def batchable(self):
        leaves = tf.nest.flatten(self.a.element_spec)
        is_fixed = all(isinstance(leaf, tf.TensorSpec) and leaf.shape.is_fully_defined() for leaf in leaves)
        return self.a if is_fixed else self.numbers

    @property
    def alike(self):
        return [self.a, self.b] if self.a.element_spec == self.b.element_spec else [self.numbers, self.other_numbers]

    def map(self, function, dataset=None, **keywords):
        """Maps a function that takes the whole element, which tf.data would unpack if it is a tuple."""
        dataset = self.a if dataset is None else dataset
        is_unpacked = type(dataset.element_spec) is tuple
        return dataset.map(as_written(lambda *parts: function(parts if is_unpacked else parts[0])), **keywords)

    def change(self, fits, make, function, **keywords):
        """Maps a function over the first leaf that `fits`, and keeps the others. If none does, `make` adds one."""

        def changed(element):
            leaves = tf.nest.flatten(element)
            for position, leaf in enumerate(leaves):
                if isinstance(leaf, tf.Tensor) and fits(leaf):
                    leaves[position] = function(leaf)
                    return tf.nest.pack_sequence_as(element, leaves)
            return function(make(number(element))), element

        return self.map(changed, **keywords)

    def new_folder(self):
        return tempfile.mkdtemp(dir=self.folder)


@dataclasses.dataclass(frozen=True)
class Step:
    build: Callable[[Given], D]
    traits: Trait = Trait.NONE
    inputs: int = 1


def numbers(dataset):
    return dataset if dataset.element_spec == support.INT else dataset.map(as_written(number))
