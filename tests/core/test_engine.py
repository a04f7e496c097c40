"""The engine while it has no workers, as in a start or a recovery."""

from contextlib import closing

from serving import eventually

from yoke.config import EngineConfig
from yoke.core.engine import Engine
from yoke.core.messages import Abort, Add
from yoke.model_config import read_model_config
from yoke.sampling import Sampler


def test_requests_queue_and_leave_at_once_and_none_goes_unanswered(checkpoint):
    folder, updates = checkpoint("llama-80"), []
    adds = [Add(index, [1], 1, Sampler()) for index in range(5)]
    config = EngineConfig(model=str(folder))
    engine = Engine(config, read_model_config(folder, config), folder, updates.extend)
    with closing(engine):
        engine.send([*adds[:3], Abort(1)])
        assert eventually(lambda: engine.snapshot().waiting == 2) and engine.health == "starting"
        engine.send([adds[3]])
    engine.send([adds[4]])
    assert [(update.request_id, update.finish) for update in updates] == [(n, "error") for n in (0, 2, 3, 4)]
