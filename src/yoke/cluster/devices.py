"""From what the nodes offer to the devices that the plan divides the model among."""

from collections import Counter
from collections.abc import Mapping

from yoke.cluster.host import Offer
from yoke.cluster.plan import Device
from yoke.errors import StartError


def spread(count: int, offers: Mapping[int, Offer]) -> list[Device]:
    """Nodes that name no number get one device each, and share the rest by their cards or cores."""
    _check_cards(offers)
    counts = {node: offer.devices or 1 for node, offer in offers.items()}
    open_nodes = [node for node, offer in offers.items() if offer.devices is None]
    rest = count - sum(counts.values())
    if rest < 0 or (rest and not open_nodes):
        raise StartError(f"-tp times -pp is {count}, but by --node-devices the nodes have {count - rest}.")
    for _ in range(rest):
        roomy = [node for node in open_nodes if _has_room(offers[node], counts[node])]
        if not roomy:
            raise StartError(
                f"-tp times -pp is {count}, but there are only {sum(counts.values())} GPUs.", "too-few-gpus"
            )
        counts[
            min(roomy, key=lambda node: (counts[node] + 1) / (len(offers[node].cards) or offers[node].cores))
        ] += 1
    return [device for node, offer in offers.items() for device in _devices(node, offer, counts[node])]


def _has_room(offer: Offer, taken: int) -> bool:
    """Ranks share a real card only if --node-devices says so."""
    return taken < len(offer.cards) or not any(card.uuid for card in offer.cards)


def _devices(node: int, offer: Offer, count: int) -> list[Device]:
    if not offer.cards:
        return [Device(node, offer.memory // count)] * count
    indices = sorted(rank % len(offer.cards) for rank in range(count))
    return [
        Device(node, offer.cards[index].free // indices.count(index), index, offer.cards[index].total)
        for index in indices
    ]


def _check_cards(offers: Mapping[int, Offer]) -> None:
    if bare := [node for node, offer in offers.items() if not offer.cards]:
        if len(bare) < len(offers):
            raise StartError(f"Node {bare[0]} sees no GPU, but other nodes do.", "no-gpu-visible")
        return
    uses = Counter(card.uuid for offer in offers.values() for card in offer.cards if card.uuid)
    if twice := [uuid for uuid, count in uses.items() if count > 1]:
        raise StartError(f"The card {twice[0]} is listed twice.", "duplicate-gpu")
