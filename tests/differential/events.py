"""Passes over a dataset as plain data: its elements, with a mark in the place of each error."""

import tensorflow as tf

from tests import support

PASSES = 2
MOST_PULLS = 30
ERROR, GUARD = "an error", "the end of a recording"


def pulled(iterator, most=MOST_PULLS, convert=lambda element: element):
    events = []
    while len(events) < most and events.count(ERROR) < 3 and GUARD not in events:
        try:
            events.append(support.exact(convert(next(iterator))))
        except StopIteration:
            break
        except tf.errors.OpError as error:
            events.append(GUARD if "than the writer recorded" in error.message else ERROR)
    return events


def one_pass(dataset, *arguments):
    try:
        iterator = iter(dataset)
    except tf.errors.OpError:
        return [ERROR]
    return pulled(iterator, *arguments)


def passes(dataset, count=PASSES):
    return [one_pass(dataset) for _ in range(count)]


def before_errors(events):
    return events[: min((events.index(mark) for mark in (ERROR, GUARD) if mark in events), default=len(events))]


def is_whole(events):
    """Whether the pass reached its end, with no error."""
    return len(events) < MOST_PULLS and before_errors(events) == events


def assert_same(got, expected, what):
    if got != expected:
        at = next((at for at, pair in enumerate(zip(got, expected, strict=False)) if pair[0] != pair[1]), None)
        detail = "" if at is None else f"; number {at} is {got[at]!r:.150}, and not {expected[at]!r:.150}"
        raise AssertionError(f"{what}: {len(got)} elements for {len(expected)}{detail}")
