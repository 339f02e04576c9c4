"""Any sequence of calls, and of things done to its file, leaves a store, its views and its pins as dicts would be.

STORE_SEQUENCES sets the number of sequences.
"""

import contextlib
import copy
import hashlib
import math
import os
import pathlib
import pickle
import shutil
import tempfile
import warnings

import hypothesis
import numpy as np
from absl.testing import absltest
from hypothesis import stateful
from hypothesis import strategies as st

from dataset_serialization import ClientStore, SerializationError, arrays, inspect_dataset
from dataset_serialization._cli import stores
from tests.store.processes import Child
from tests.store.support import contents, documented_sample, numbers, sql
from tests.support import values

IDS = st.sampled_from(["a", "b", "c", ""]) | st.text(max_size=2)
DATA = st.lists(st.integers(0, 1), max_size=2) | st.just(
    [5, 6, 7, 8]
)  # Few, so that clients often share their content.
ROUNDS = st.tuples(st.integers(0, 1), st.sampled_from(["default", "other"]))
check = absltest.TestCase()


def plus_ten(client):
    return client.map(lambda x: x + 10)


def shuffled(client):
    return client.shuffle(9)


def write_elsewhere(path, client_id, data):
    with ClientStore(path, "a") as store:
        store[client_id] = numbers(*data)


def sorted_values(clients):
    return {name: sorted(data) for name, data in clients.items()}


def documented_side(client_id, examples, depth, is_test):
    """Half of the examples, by the method that docs/formats/seeds.md gives."""
    words = hashlib.shake_256(f"examples 0 {depth} {client_id}".encode()).digest(8 * len(examples))
    held_out = np.argsort(np.frombuffer(words, "<u8"))[: math.floor(len(examples) / 2 + 0.5)]
    return [example for position, example in enumerate(examples) if (position in held_out) == is_test]


class StoreMachine(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.path = os.path.join(self.folder.name, "store")
        self.store = ClientStore(self.path, "a")
        self.clients, self.pinned, self.pinned_steps = {}, {}, {}
        self.backup_path, self.backup = os.path.join(self.folder.name, "backup"), None
        self.to_close = contextlib.ExitStack()
        self.start_view()

    def start_view(self):
        self.view, self.chosen, self.steps = self.store, None, []

    def in_view(self):
        found = {
            name: data for name, data in sorted(self.clients.items()) if self.chosen is None or name in self.chosen
        }
        for position, step in enumerate(self.steps):
            depth = sum(before != "plus ten" for before in self.steps[:position])
            for name, data in found.items():
                found[name] = [x + 10 for x in data] if step == "plus ten" else documented_side(name, data, depth, step)
        return found

    def teardown(self):
        with self.folder, self.to_close, self.store:
            stores.verify(self.path, ())

    @stateful.rule(client_id=IDS, data=DATA)
    def set(self, client_id, data):
        self.store[client_id] = numbers(*data)
        self.clients[client_id] = data

    @stateful.rule(clients=st.dictionaries(IDS, DATA, max_size=3), fails=st.booleans())
    def update(self, clients, fails):
        pairs = [(client_id, numbers(*data)) for client_id, data in clients.items()]
        if fails:
            check.assertRaises(TypeError, self.store.update, [*pairs, ("a", "not a dataset")])
        else:
            self.store.update(pairs)
            self.clients.update(clients)

    @stateful.rule(client_id=IDS)
    def delete(self, client_id):
        if self.clients.pop(client_id, None) is None:
            check.assertRaises(KeyError, self.store.__delitem__, client_id)
        else:
            del self.store[client_id]

    @stateful.rule(key=ROUNDS, size=st.integers(1, 3))
    def sample_and_pin(self, key, size):
        size = min(size, len(self.clients))
        cohort = self.store.sample(size, key[0])
        check.assertEqual(cohort, documented_sample(self.clients, size, key[0], 0))
        if key in self.pinned:
            check.assertRaises(ValueError, self.store.pin_round, key[0], cohort, key[1])
        else:
            self.store.pin_round(key[0], cohort, key[1])
            self.pinned[key] = {client_id: self.clients[client_id] for client_id in cohort}

    @stateful.precondition(lambda self: self.clients and len(self.steps) < 3)
    @stateful.rule(step=st.sampled_from(["plus ten", False, True]))
    def add_step(self, step):
        """A boolean is the side of a split."""
        self.view = self.view.preprocess(plus_ten) if step == "plus ten" else self.view.split(0.5)[step]
        self.steps.append(step)

    @stateful.rule(size=st.integers(0, 2))
    def subset(self, size):
        self.chosen = list(self.in_view())[:size]
        self.view = pickle.loads(pickle.dumps(self.view.subset(self.chosen)))

    @stateful.precondition(lambda self: self.clients)
    @stateful.rule(key=ROUNDS, seed=st.integers(0, 1))
    def train_and_pin(self, key, seed):
        view, expected = self.view.preprocess(shuffled), self.in_view()
        ids = view.sample(len(expected), key[0])
        cohort = contents(view.cohort(key[0], ids, seed=seed))
        check.assertEqual(sorted_values(cohort), sorted_values(expected))
        streamed = values(view.stream(key[0], ids, seed=seed))
        check.assertEqual(streamed, [(position, x) for position, name in enumerate(ids) for x in cohort[name]])
        if key not in self.pinned:
            view.pin_round(key[0], ids, key[1], seed=seed)
            self.pinned[key] = cohort
            self.pinned_steps[key] = len(self.steps) + 2  # The preprocessing, and the round's conditions.

    @stateful.rule(key=ROUNDS)
    def unpin(self, key):
        self.pinned_steps.pop(key, None)
        if self.pinned.pop(key, None) is None:
            check.assertRaises(KeyError, self.store.unpin_round, *key)
        else:
            self.store.unpin_round(*key)

    @stateful.rule(how=st.sampled_from(["compact", "convert", "reopen", "pickle", "clear", "start empty"]))
    def maintain(self, how):
        if how == "compact":
            self.store.compact()
        elif how == "convert":
            stores.convert(self.path, self.path, None)
        elif how == "clear":
            self.store.clear()
            self.clients = {}
        else:
            self.store.close()
            if how == "start empty":
                self.store, self.clients, self.pinned, self.pinned_steps = ClientStore(self.path, "w"), {}, {}, {}
            else:
                self.store = pickle.loads(pickle.dumps(self.store)) if how == "pickle" else ClientStore(self.path, "a")
            self.start_view()

    @stateful.rule(how=st.sampled_from(["read", "inspect", "store"]), client_id=IDS, data=DATA)
    def open_the_file_and_let_another_process_write(self, how, client_id, data):
        if how == "read":
            for path in pathlib.Path(self.folder.name).iterdir():
                path.read_bytes()
        elif how == "inspect":
            check.assertRaises(SerializationError, inspect_dataset, self.path)
        else:
            ClientStore(self.path, "a").close()
        Child(write_elsewhere, self.path, client_id, data).result()
        self.clients[client_id] = data

    @stateful.rule(with_log=st.booleans())
    def copy_the_file(self, with_log):
        """A copy has every write, or says that it may not."""
        with tempfile.TemporaryDirectory() as folder:
            has_log = os.path.exists(f"{self.path}-wal")
            if with_log and has_log:
                shutil.copy(f"{self.path}-wal", folder)
            with warnings.catch_warnings(record=True) as caught:
                warnings.filterwarnings("always", ".*may lack its latest writes")
                ClientStore(copied := shutil.copy(self.path, folder), "a").close()
            check.assertLen(caught, has_log and not with_log)
            if not caught:
                os.replace(copied, self.backup_path)
                self.backup = copy.deepcopy((self.clients, self.pinned, self.pinned_steps))
                with ClientStore(self.backup_path) as backup:
                    check.assertEqual(contents(backup), self.clients)

    @stateful.rule(closes_at_once=st.booleans())
    def delete_the_file(self, closes_at_once):
        os.remove(self.path)
        self.go_on_with_successor(({}, {}, {}), closes_at_once)

    @stateful.precondition(lambda self: self.backup)
    @stateful.rule(closes_at_once=st.booleans())
    def replace_the_file(self, closes_at_once):
        os.replace(shutil.copy(self.backup_path, f"{self.backup_path}2"), self.path)
        self.go_on_with_successor(copy.deepcopy(self.backup), closes_at_once)

    def go_on_with_successor(self, state, closes_at_once):
        old, self.store = self.store, ClientStore(self.path, "a")
        self.clients, self.pinned, self.pinned_steps = state
        self.start_view()
        self.set("a", [1])
        check.assertRaisesRegex(OSError, "while it was open", old.update, b=numbers(0))
        old.close() if closes_at_once else self.to_close.enter_context(old)

    @stateful.invariant()
    def agrees(self):
        store = self.store
        check.assertEqual(list(contents(store).items()), sorted(self.clients.items()))
        check.assertLen(store, len(self.clients))
        pinned = {
            (number, run): contents(store.round(number, run)) for run in store.runs() for number in store.rounds(run)
        }
        check.assertEqual(pinned, self.pinned)

    @stateful.invariant()
    def the_view_reads_the_store_as_it_is(self):
        expected = self.in_view()
        check.assertEqual(list(contents(self.view).items()), list(expected.items()))
        check.assertEqual(self.view.counts(), {name: len(data) for name, data in expected.items()})
        with arrays.open_store(self.path) as clients:
            check.assertEqual({name: rows[:].tolist() for name, rows in clients.items()}, self.clients)

    @stateful.invariant()
    def holds_each_content_in_use_once(self):
        users = " UNION ".join(f"SELECT content FROM {table}" for table in ("clients", "pins", "steps"))
        check.assertCountEqual(sql(self.path, "SELECT id FROM contents"), sql(self.path, users))
        check.assertCountEqual(sql(self.path, "SELECT content FROM chunks"), sql(self.path, users))
        check.assertLen(sql(self.path, "SELECT DISTINCT data FROM chunks"), len(sql(self.path, users)))
        check.assertLen(sql(self.path, "SELECT * FROM steps"), sum(self.pinned_steps.values()))


class StateMachineTest(absltest.TestCase):
    def test_each_step_on_the_file(self):
        """The few random sequences of an ordinary run may miss one."""
        machine = StoreMachine()
        self.addCleanup(machine.teardown)
        for step, *arguments in [
            (machine.set, "b", [0]),
            (machine.sample_and_pin, (0, "default"), 1),
            (machine.open_the_file_and_let_another_process_write, "read", "c", [1]),
            (machine.copy_the_file, False),
            (machine.copy_the_file, True),
            (machine.delete_the_file, False),
            (machine.replace_the_file, True),
        ]:
            step(*arguments)
            machine.agrees()

    def test_the_store_agrees_with_dicts(self):
        settings = hypothesis.settings(
            max_examples=int(os.environ.get("STORE_SEQUENCES", 6)),
            stateful_step_count=20,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=[hypothesis.HealthCheck.too_slow],
        )
        stateful.run_state_machine_as_test(StoreMachine, settings=settings)


if __name__ == "__main__":
    absltest.main()
