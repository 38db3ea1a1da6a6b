"""Off loopback, the device's HTTP interface answers only its token."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

from deployment import wait_for
from edgefl import Device
from edgefl.harness.brokers import free_port, is_listening

REQUESTS = ("GET", "/status"), ("GET", "/healthz"), ("POST", "/predict"), ("POST", "/rows")


def test_off_loopback_every_request_needs_the_token(device, monkeypatch):
    # The socket stays on loopback; only the program's view of it changes.
    monkeypatch.setattr("edgefl_device.serving.program.is_loopback", lambda host: False)
    stop, port = threading.Event(), free_port()

    def statuses(**headers):
        found = set()
        for method, path in REQUESTS:
            with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                body = '[{"x": 0, "y": 3, "side": "north"}]' if method == "POST" else None
                connection.request(
                    method, path, body, headers | {"Content-Type": "application/json"}
                )
                found.add(connection.getresponse().status)
        return found

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(Device(device).serve, http=str(port), stop=stop)
        try:
            wait_for(lambda: serving.done() or is_listening(port))
            token = (file := device / "api.token").read_text().strip()
            assert statuses() == statuses(Authorization=f"Bearer {token[:-1]}") == {401}
            assert not any(each.stat().st_size for each in (device / "rows").glob("*.jsonl"))
            assert statuses(Authorization=f"Bearer {token}") == {200}
        finally:
            stop.set()
    assert file.stat().st_mode & 0o077 == 0
