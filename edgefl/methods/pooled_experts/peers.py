"""The device among its peers: answers their calls, and makes its own."""

import threading
from collections.abc import Mapping

from edgefl.methods.pooled_experts.asking import borrow_backbone
from edgefl.methods.pooled_experts.checkpoint import PoolCheckpoint
from edgefl.methods.pooled_experts.host import Host, max_call_bytes
from edgefl.methods.pooled_experts.model.layout import BackbonePackage
from edgefl.methods.pooled_experts.records import Pool, Response, pack
from edgefl.methods.pooled_experts.settings import PooledSettings
from edgefl.privacy.grants import MODEL
from edgefl.roles.device import DeviceContext
from edgefl.transport.calls.caller import Failure
from edgefl.transport.calls.calling import Calling
from edgefl.transport.calls.frames import FRAMES
from edgefl.transport.link import Packet
from edgefl.wire import topics
from edgefl.wire.peer_channel import PeerChannel
from edgefl_models.weights import Weights


class Peers:
    """A device's link to the pool. `failure` is an error of its own, met serving another."""

    def __init__(self, context: DeviceContext) -> None:
        job, store, session = context.job, context.store, context.session
        membership = store.membership()
        assert membership.offer and session
        self.name, self._fleet = membership.invitation.device, membership.invitation.fleet
        self.package = BackbonePackage(context.package.folder)
        self.checkpoint = PoolCheckpoint(store, self.package, job.seed)
        shares, lends = context.owner.shares_weights, MODEL in store.grants()
        self.host = Host(job, self.package, self.name, self.checkpoint, shares, lends)
        self.failure: Exception | None = None
        self._job, self._session = job, session
        self._pool: Pool | None = None
        self._one_caller = threading.Lock()
        this_job = membership.offer.number.to_bytes(8, "big") + membership.offer.package[:8]
        self._channel = PeerChannel(self._fleet, self.name, membership.identity, this_job, FRAMES)
        self.calling = Calling(
            self._channel,
            self._publish,
            self._serve,
            max_bytes=max_call_bytes(self.package),
            patience_s=PooledSettings.of(job).patience_s,
        )
        session.link.subscribe(topics.peer(self._fleet, "+", self.name))

    def pool(self) -> Pool:
        assert self._pool, "a call to train comes with the pool"
        return self._pool

    def follow(self, pool: Pool | None) -> None:
        if pool and pool is not self._pool:
            self.host.experts = frozenset(pool.experts_of(self.name))
            self._channel.keys = {name: peer.keys for name, peer in pool.peers.items()}
            self._pool = pool

    def receive(self, packet: Packet) -> None:
        """Raises Dropped. Before the gateway has named the peers, a caller has to try again."""
        if self._pool:
            self.calling.receive(topics.sender_of(packet.topic), packet.payload)

    def exchange(self, requests: Mapping[str, bytes]) -> dict[str, bytes | Failure]:
        """The device's own experts work while the others' messages travel."""
        remote = {name: request for name, request in requests.items() if name != self.name}
        outcomes: dict[str, bytes | Failure] = {}
        with self._one_caller:
            self.calling.start(remote)
            if self.name in requests:
                outcomes[self.name] = self.host.serve(self.name, requests[self.name])
            return outcomes | self.calling.wait(remote)

    def backbone(self) -> tuple[Weights, int]:
        """The one to train or to serve, and the number of turns that it has been through."""
        turns, borrowed = self.checkpoint.turn.turns, None
        if PooledSettings.of(self._job).backbone == "relay":
            borrowed = borrow_backbone(self.exchange, self.pool(), self.package.shapes, turns)
        return borrowed or (self.checkpoint.backbone(), turns)

    def close(self) -> None:
        self.calling.close()
        self.host.save_through()
        self.checkpoint.close()

    def _serve(self, caller: str, request: bytes) -> bytes:
        try:
            return self.host.serve(caller, request)
        except Exception as error:  # the device's loop raises it
            self.failure = error
            return pack(Response(refusal="it has failed"))

    def _publish(self, recipient: str, packet: bytes) -> None:
        self._session.publish(topics.peer(self._fleet, self.name, recipient), packet)
