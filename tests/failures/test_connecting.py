import socket

import pytest

from deployment import fail, patched, wait_for
from edgefl.harness.brokers import Broker, free_port
from failures.scene import Scene

NO_DNS = """
import socket
def unknown(*_, **__):
    raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
socket.getaddrinfo = unknown
"""
DENY_TOPICS = """
authorization { users: [{user: u, password: p, permissions: {subscribe: {deny: "edgefl.>"}}}] }
"""
IMPATIENT = patched("edgefl.transport.connection.CONNECT_TIMEOUT_S", 1)


@pytest.mark.parametrize("broker_kind", ["mosquitto"], indirect=True)
def test_failure_to_connect_names_its_cause(scene, template, broker):
    def enrolment(url):
        return "device", "enrol", scene.device("a"), scene.invite("a", "--broker", url)

    scene.found(template)
    lost = scene.start_after(NO_DNS, "dns", *enrolment(broker.url))
    assert lost.process.wait(120) == 1 and "DNS" in lost.last_words()
    assert "was refused" in fail(*enrolment(f"mqtt://127.0.0.1:{free_port()}"))
    assert "TLS handshake" in fail(*enrolment(broker.url.replace("mqtt:", "mqtts:")))
    with Broker("mosquitto", "allow_anonymous false") as guarded:
        assert "refused the login" in fail(*enrolment(guarded.url))


@pytest.mark.parametrize("broker_kind", ["nats"], indirect=True)
def test_denied_topic_is_named_in_the_status(broker_kind, template, tmp_path):
    with (
        Broker("nats", DENY_TOPICS) as confined,
        Scene(tmp_path, confined.url.replace("//", "//u:p@")) as scene,
    ):
        scene.found(template)
        wait_for(lambda: "denies a subscription" in scene.status()["problem"])


def test_stalled_tls_handshake_is_given_up(scene, template):
    scene.found(template)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        token = scene.invite("a", "--broker", f"mqtts://127.0.0.1:{silent.getsockname()[1]}")
        enrolling = scene.start_after(IMPATIENT, "a", "device", "enrol", scene.device("a"), token)
        assert enrolling.process.wait(120) == 1 and "timed out" in enrolling.last_words()
