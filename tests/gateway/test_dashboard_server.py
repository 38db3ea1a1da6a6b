import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from edgefl_gateway.dashboard import serve_dashboard, status_cache
from edgefl_models.errors import EdgeflError
from sample_status import new_fleet, status

TOKEN = "open-sesame"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
PRIVATE = ("/", "/status.json", "/metrics", "/overview.html", "/live.js", "/nothing")


@pytest.fixture
def serve():
    def serve(read_status=status, token=TOKEN):
        url = stack.enter_context(serve_dashboard("127.0.0.1:0", read_status, token))
        assert token not in url

        def get(path, headers=BEARER, method="GET"):
            with closing(HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
                connection.request(method, path, headers=headers)
                response = connection.getresponse()
                response.body = response.read()
                return response

        return get

    with ExitStack() as stack:
        yield serve


def samples(get):
    families = text_string_to_metric_families(get("/metrics").body.decode())
    return {
        (sample.name.removeprefix("edgefl_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_json_is_the_status_and_is_compressed_on_request(serve):
    shown = status()
    get = serve(lambda: shown)
    assert json.loads(get("/status.json").body) == shown
    packed = get("/status.json", BEARER | {"Accept-Encoding": "gzip"}).body
    assert json.loads(gzip.decompress(packed)) == shown


def test_only_the_pages_own_files_are_served_and_nothing_is_written(serve):
    get = serve()
    assert "default-src 'none'" in get("/").headers["Content-Security-Policy"]
    assert get("/", method="HEAD").status == 200
    assert get("/../server.py").status == 404
    assert get("/", method="POST").status == 405


def test_charts_are_drawn_for_any_width_that_is_asked(serve):
    get = serve()
    for asked, drawn in (("333", 333), ("0", 200), ("99999", 2000), ("-1", 480), ("9" * 5000, 480)):
        assert f' {drawn} 200"' in get(f"/overview.html?width={asked}").body.decode()


def test_all_but_health_needs_the_token_on_loopback_too(serve):
    get = serve()
    wrong = ["Bearer", "Bearer open", "Bearer sésame", f"Basic {TOKEN}"]
    for headers in [{}, {"Host": "localhost"}, *({"Authorization": text} for text in wrong)]:
        assert {get(path, headers).status for path in PRIVATE} == {401}
    assert {get(f"/?token={text}", {}).status for text in ("", "open", "%ff")} == {401}
    assert get("/healthz", {}).status == get("/metrics", BEARER).status == 200


def test_first_visit_trades_the_token_for_a_cookie_that_opens_this_gateway_only(serve):
    get, other = serve(), serve(token="another")
    first = get(f"/?token={TOKEN}", {})
    cookie, *flags = first.headers["Set-Cookie"].split("; ")
    assert (first.status, first.headers["Location"]) == (303, "./")
    assert set(flags) == {"HttpOnly", "Max-Age=2592000", "SameSite=Lax"} and TOKEN not in cookie
    assert get("/status.json", {"Cookie": f'junk="{{; {cookie}'}).status == 200
    assert get("/status.json", {"Cookie": cookie[:-1]}).status == 401
    assert other("/status.json", {"Cookie": cookie}).status == 401


def test_empty_token_is_refused(serve):
    with pytest.raises(EdgeflError, match=r"dashboard\.token"):
        serve(token="\n")


@pytest.mark.parametrize(
    ("outcome", "code", "words"),
    [
        (status(), 200, b"ok\n"),
        (status(problem="secret", broker_connected=False), 503, b"The broker is unreachable.\n"),
        (status(problem="The sums were unusable"), 503, b"The gateway has a problem.\n"),
        (EdgeflError("/secret/gateway.db is damaged"), 503, b"The status cannot be read.\n"),
        (OSError("secret"), 503, b"The status cannot be read.\n"),
    ],
)
def test_health_gives_the_cause_and_nothing_else(serve, outcome, code, words):
    answer = serve(Mock(side_effect=[outcome]))("/healthz")
    assert (answer.status, answer.body) == (code, words)


def test_failure_is_explained_to_a_reader_and_passes(serve, monkeypatch):
    monkeypatch.setattr(status_cache, "FRESH_S", 0)
    get = serve(Mock(side_effect=[EdgeflError("gateway.db is damaged"), status()]))
    assert get("/metrics").body == b"gateway.db is damaged\n"
    assert get("/metrics").status == 200


def test_many_readers_share_one_reading(serve, monkeypatch):
    monkeypatch.setattr(status_cache, "FRESH_S", 3600)
    read_status = Mock(return_value=status())
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(serve(read_status), ["/status.json", "/metrics", "/healthz"] * 8))
    assert {answer.status for answer in answers} == {200}
    assert read_status.call_count == 1


def test_health_fails_while_a_reading_hangs(serve, monkeypatch):
    monkeypatch.setattr(status_cache, "LONGEST_WAIT_S", 0.05)
    began, may_end = threading.Event(), threading.Event()

    def hang():
        began.set()
        may_end.wait(30)
        return status()

    get = serve(hang)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(get, "/healthz")
        assert began.wait(30)
        code = get("/healthz").status
        may_end.set()
    assert code == 503


def test_metrics_carry_the_status(serve):
    odd = 'a "b"\nedgefl_round 99'
    found = samples(serve(lambda: status(dropped={odd: 4})))
    expected = {
        ("round",): 12,
        ("broker_connected",): 1,
        ("score", "accuracy"): pytest.approx(0.9),
        ("last_round_up_bytes",): 48_000,
        ("devices", "idle"): 2,
        ("devices", "absent"): 0,
        ("releases", "refused"): 1,
        ("device_state", "shed", "training"): 1,
        ("device_memory_bytes", "barn"): 312e6,
        ("device_cloned", "kitchen"): 1,
        ("device_problem", "shed"): 1,
        ("dropped_messages_total", odd): 4,
    }
    assert {key: found[key] for key in expected} == expected
    assert ("device_temperature_celsius", "porch") not in found


def test_new_fleet_has_no_made_up_figures(serve):
    names = {name for name, *_ in samples(serve(new_fleet))}
    assert "round" in names and not names & {"score", "release", "last_round_loss"}
