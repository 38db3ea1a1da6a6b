"""A gateway's and a device's real endpoints, joined by lists in place of a broker."""

from edgefl.transport.endpoint import Endpoint
from edgefl.transport.spool import Spool
from edgefl.transport.transfers import Inbox, Outbox
from edgefl.wire.device_channel import DeviceChannel
from edgefl.wire.gateway_channel import GatewayChannel, Registration
from edgefl.wire.invitation import Invitation
from edgefl.wire.keys import Certificate, Identity
from edgefl.wire.messages import Offer
from edgefl.wire.topics import GATEWAY

FLEET, NAME, SECRET = "fleet-test", "pi", bytes(range(32))
MAX_BYTES = 2**21


class Registry(dict):
    registration = dict.get

    def enrol(self, device, keys):
        self[device] = self[device]._replace(keys=keys)


class Pair:
    def __init__(self, folder, post_quantum):
        self.folder = folder
        self.root, self.gateway_keys, self.device_keys = (
            Identity.generate(post_quantum) for _ in range(3)
        )
        self.registry = Registry({NAME: Registration(SECRET, None)})
        self.invitation = Invitation(FLEET, NAME, "", self.root.public.signing, SECRET)
        self.up, self.down = [], []
        self.start_gateway()
        self.start_device()
        self.greet()

    def start_gateway(self):
        certificate = Certificate(FLEET, 1, self.gateway_keys.public)
        signed = self.root.signed("certificate", certificate)
        self.gateway_channel = GatewayChannel(FLEET, self.gateway_keys, signed, self.registry)
        self.gateway = self._endpoint("gateway", self.gateway_channel, self.gateway_keys, self.down)

    def start_device(self):
        self.device_channel = DeviceChannel(self.invitation, self.device_keys, None)
        self.device = self._endpoint("device", self.device_channel, self.device_keys, self.up)

    def greet(self):
        self.device.send(GATEWAY, self.device_channel.hello(["none"], "test"))
        hello = self.gateway.receive(NAME, self.up.pop())
        self.gateway.send(NAME, self.gateway_channel.welcome(NAME, hello, Offer(b"", SECRET, 0)))
        return self.device.receive(GATEWAY, self.down.pop())

    def pump(self, carries=lambda packet: True):
        """Delivers until nothing is left, and returns the whole messages."""
        arrived = []
        while self.up or self.down:
            packets, endpoint, sender = (
                (self.up, self.gateway, NAME) if self.up else (self.down, self.device, GATEWAY)
            )
            if carries(packet := packets.pop(0)):
                arrived.append(endpoint.receive(sender, packet))
        return [message for message in arrived if message is not None]

    def _endpoint(self, side, channel, keys, sent):
        inbox = Inbox(Spool(self.folder / side), MAX_BYTES)
        return Endpoint(
            channel, Outbox(keys.chunking), inbox, lambda _, packet: sent.append(packet), id
        )
