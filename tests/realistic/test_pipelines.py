"""Pipelines as practitioners write them arrive, replay, shard and resume."""

from absl.testing import absltest, parameterized

from tests.realistic import checks
from tests.realistic.pipelines import PIPELINES


class RealisticTest(checks.WaysTest):
    @parameterized.named_parameters(*PIPELINES.items())
    def test_every_way(self, build):
        self.check_every_way(build)


if __name__ == "__main__":
    absltest.main()
