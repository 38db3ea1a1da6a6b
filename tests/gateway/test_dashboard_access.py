"""The dashboard on an address that is not loopback, in a network namespace of the test's own."""

import shutil
import subprocess
import sys

import pytest

OWN_NETWORK = ("unshare", "--map-root-user", "--net")
VISITS = """
import subprocess
from http.client import HTTPConnection
from urllib.parse import urlsplit

from edgefl_gateway.dashboard import serve_dashboard

subprocess.run("ip link set lo up && ip address add 192.0.2.1/32 dev lo", shell=True, check=True)
with serve_dashboard("0.0.0.0:0", lambda: {"problem": ""}, "open-sesame") as url:
    for headers in (
        {},
        {"Host": "localhost"},
        {"Authorization": "Bearer wrong"},
        {"Authorization": "Bearer open-sesame"},
    ):
        connection = HTTPConnection("192.0.2.1", urlsplit(url).port, timeout=30)
        connection.request("GET", "/status.json", headers=headers)
        print(connection.getresponse().status)
"""


def test_from_another_address_only_the_token_opens_the_dashboard():
    has_tools = shutil.which("unshare") and shutil.which("ip")
    if not has_tools or subprocess.run([*OWN_NETWORK, "true"]).returncode:
        pytest.skip("no network namespace can be made here")
    visits = subprocess.run(
        [*OWN_NETWORK, sys.executable, "-c", VISITS], capture_output=True, text=True, timeout=120
    )
    assert visits.stdout.split() == ["401", "401", "401", "200"], visits.stderr
