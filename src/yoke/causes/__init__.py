"""The one table of what stops an engine: how each cause shows in a log, why it happens and what cures it."""

from yoke.causes import collectives, driver, host, model, network
from yoke.causes.cause import Cause as Cause

TOPICS: dict[str, tuple[Cause, ...]] = {
    "Driver and cards": driver.CAUSES,
    "Collectives": collectives.CAUSES,
    "Nodes and network": network.CAUSES,
    "Model, settings and device memory": model.CAUSES,
    "Host and workers": host.CAUSES,
}
CAUSES: dict[str, Cause] = {cause.id: cause for causes in TOPICS.values() for cause in causes}
