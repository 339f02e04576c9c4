"""Does arithmetic on int64 scalars: at once where the operands are known, and by nodes where they are not."""

import operator
from collections.abc import Callable

import tensorflow as tf

from dataset_serialization._graph.ir.pipeline import Node, constant, make

Int = int | Node
MAX = 2**63 - 1


def node_of(number: Int) -> Node:
    """Returns a number as a node."""
    return number if isinstance(number, Node) else constant(number, tf.int64)


def known(node: Node) -> int | None:
    """Returns the value of a scalar constant."""
    if node.op != "Const" or node.controls:
        return None
    numbers = node.attr("value").tensor.int64_val
    return numbers[0] if len(numbers) == 1 else int(node.tensor())


def of(node: Node) -> Int:
    """Returns a node as a number if it is a constant, and otherwise as it is."""
    number = known(node)
    return node if number is None else number


def _binary(op: str, python: Callable[[int, int], int], neutral: int | None = None) -> Callable[[Int, Int], Int]:
    def apply(one: Int, other: Int) -> Int:
        if other == neutral:
            return one
        if isinstance(one, int) and isinstance(other, int):
            return (python(one, other) + 2**63) % 2**64 - 2**63  # It wraps, as the op does.
        return make(op, [node_of(one), node_of(other)], T=tf.int64)

    return apply


add = _binary("AddV2", operator.add, 0)
subtract = _binary("Sub", operator.sub, 0)
multiply = _binary("Mul", operator.mul, 1)
divide = _binary("FloorDiv", operator.floordiv, 1)
remainder = _binary("FloorMod", operator.mod)
maximum = _binary("Maximum", max)
minimum = _binary("Minimum", min)


def if_negative(number: Int, then: Int, otherwise: Int) -> Int:
    """Returns `then` if the number is negative, and else `otherwise`."""
    if isinstance(number, int):
        return then if number < 0 else otherwise
    is_negative = make("Less", [number, node_of(0)], T=tf.int64)
    return make("SelectV2", [is_negative, node_of(then), node_of(otherwise)], T=tf.int64)
