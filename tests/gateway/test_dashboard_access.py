"""The dashboard from another address, in a network namespace of the test's own, and by proxy."""

import os
import shutil
import ssl
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from benchmarks.faults.tls import tls_listener
from dashboard_page import DashboardPage
from deployment import wait_for
from edgefl.harness.brokers import free_port, is_listening
from edgefl.harness.processes import Child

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


NGINX = """
daemon off; master_process off; pid {folder}/pid; events {{}}
http {{
    access_log off;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate {certificate};
        ssl_certificate_key {key};
        location /fleet/ {{
            proxy_pass http://127.0.0.1:{gateway_port}/;
            proxy_set_header X-Forwarded-Proto $scheme;
        }}
    }}
}}
"""


def test_behind_a_tls_proxy_the_page_works_and_only_with_its_token(deployment, browser, tmp_path):
    if not (nginx := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs nginx")
    port, gateway_port = free_port(), free_port()
    _, certificate = tls_listener(tmp_path, port)
    files = {"folder": tmp_path, "certificate": certificate, "key": certificate.with_suffix(".key")}
    settings = tmp_path / "nginx.conf"
    settings.write_text(NGINX.format(port=port, gateway_port=gateway_port, **files))
    deployment.init()
    deployment.start_gateway("--http", gateway_port)
    url, page = f"https://127.0.0.1:{port}/fleet/", DashboardPage(browser)
    with Child([nginx, "-e", "stderr", "-c", str(settings)], log=tmp_path / "nginx.log"):
        wait_for(lambda: is_listening(port) and is_listening(gateway_port), 30)
        with pytest.raises(HTTPError, match="401") as refusal:
            urlopen(f"{url}status.json", context=ssl.create_default_context(cafile=certificate))
        refusal.value.close()
        browser.execute_cdp_cmd("Security.setIgnoreCertificateErrors", {"ignore": True})
        page.visit(url, (deployment.gateway / "dashboard.token").read_text().strip())
        assert browser.current_url == url and page.texts("#round h2") == ["Round 0 of 3"]
        assert [cookie["secure"] for cookie in browser.get_cookies()] == [True]
