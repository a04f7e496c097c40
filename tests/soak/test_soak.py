"""The short form of `make soak`: one kill, one freeze, and two calm rounds."""

import pytest
from soak.cases import ROUTES, save_model
from soak.rounds import soak


@pytest.mark.timeout(600)
def test_nothing_is_lost_wrong_or_leaked(tmp_path):
    run = soak(save_model(tmp_path), seed=0, minutes=0, seconds=1, cases=20, worker_timeout=5)
    assert not run.problems
    happened = [*ROUTES, "workers killed", "workers frozen", "disconnects", "slow readers"]
    happened += ["preemptions", "tokens from drafts", "prompt tokens from the cache"]
    assert all(run.counts[name] for name in happened), run.counts
