"""Calls `edgefl device serve` as an application on the device would."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from deployment import wait_for
from edgefl import Device
from edgefl.harness.processes import Child
from edgefl.simulation.fleet import EDGEFL

JSON = {"Content-Type": "application/json"}


class Server(Child):
    def __init__(self, folder, *options, env=None):
        log = folder.with_name(f"{folder.name}-serve.log")
        log.unlink(missing_ok=True)
        arguments = ("device", "serve", folder, "--http", "127.0.0.1:0", *options)
        super().__init__([*EDGEFL, *map(str, arguments)], log=log, env=env)
        self.port = int(wait_for(self._announced_port)[0])

    def _announced_port(self):
        assert self.process.poll() is None, self.last_words()
        return re.findall(r"listening on http://127.0.0.1:(\d+)", self.log.read_text())

    def connect(self):
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=60))

    def ask(self, method, path, body=None, headers=JSON):
        with self.connect() as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def get(self, path):
        return self.ask("GET", path)

    def post(self, path, value):
        return self.ask("POST", path, json.dumps(value))


@contextmanager
def running(folder, **options):
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(Device(folder).run, stop=stop, **options)
        try:
            yield Device(folder)
        finally:
            stop.set()
    run.result()
