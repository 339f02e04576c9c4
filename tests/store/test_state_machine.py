"""Any sequence of calls leaves a store with what two dicts would hold."""

import os
import pickle
import tempfile

import hypothesis
from absl.testing import absltest
from hypothesis import stateful
from hypothesis import strategies as st

from dataset_serialization import ClientStore
from dataset_serialization._cli import stores
from tests.store.support import contents, documented_sample, numbers, sql

IDS = st.sampled_from(["a", "b", "c", ""]) | st.text(max_size=2)
DATA = st.lists(st.integers(0, 1), max_size=2)  # Few, so that clients often share their content.
ROUNDS = st.tuples(st.integers(0, 1), st.sampled_from(["default", "other"]))
check = absltest.TestCase()


class StoreMachine(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.path = os.path.join(self.folder.name, "store")
        self.store = ClientStore(self.path, "a")
        self.clients, self.pinned = {}, {}

    def teardown(self):
        with self.folder, self.store:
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

    @stateful.rule(key=ROUNDS)
    def unpin(self, key):
        if self.pinned.pop(key, None) is None:
            check.assertRaises(KeyError, self.store.unpin_round, *key)
        else:
            self.store.unpin_round(*key)

    @stateful.rule(how=st.sampled_from(["compact", "reopen", "pickle", "clear", "start empty"]))
    def maintain(self, how):
        if how == "compact":
            self.store.compact()
        elif how == "clear":
            self.store.clear()
            self.clients = {}
        else:
            self.store.close()
            if how == "start empty":
                self.store, self.clients, self.pinned = ClientStore(self.path, "w"), {}, {}
            else:
                self.store = pickle.loads(pickle.dumps(self.store)) if how == "pickle" else ClientStore(self.path, "a")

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
    def holds_each_content_in_use_once(self):
        in_use = {tuple(data) for group in (self.clients, *self.pinned.values()) for data in group.values()}
        for table in ("contents", "chunks"):
            check.assertEqual(sql(self.path, f"SELECT count(*) FROM {table}"), [(len(in_use),)])


class StateMachineTest(absltest.TestCase):
    def test_the_store_agrees_with_dicts(self):
        settings = hypothesis.settings(
            max_examples=20,
            stateful_step_count=20,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=[hypothesis.HealthCheck.too_slow],
        )
        stateful.run_state_machine_as_test(StoreMachine, settings=settings)


if __name__ == "__main__":
    absltest.main()
