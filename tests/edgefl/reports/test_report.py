import pytest
from selenium.webdriver.common.by import By

from edgefl.reports.report import render_report

MARKUP = '"><img src=x onerror="document.title=1"></table><script>document.title=1</script>'


def sample(**changes):
    rounds = [
        {"round": n, "devices": 3, "seconds": 1.5, "up_bytes": 4000, "down_bytes": 6000}
        | ({"score": 0.95 - 0.8 / n} if n % 2 == 0 else {})
        for n in range(1, 21)
    ]
    devices = [
        {"name": "kitchen", "rows": 600, "labels": {"on": 450, "off": 150}},
        {"name": "garage", "rows": 300, "labels": {"off": 100, "dim": 200}},
        {"name": "shed", "rows": 100, "labels": {"dim": 100}},
    ]
    return {
        "format": 1,
        "job": {"rounds": 20, "data": {"task": "classify"}, "model": {"name": "moe"}},
        "method": "federated",
        "broker": "embedded",
        "seconds": 41.2,
        "metric": "accuracy",
        "score": 0.9125,
        "onnx_score": 0.91,
        "trainable_parameters": 100_000,
        "float32_bytes": 400_000,
        "bundle_bytes": 150_000,
        "up_bytes": 4000,
        "down_bytes": 6000,
        "setup_bytes": 21_000,
        "weights_sha256": "ab" * 32,
        "curve_data": "validation",
        "notes": ["The training file was the sample."],
        "expert_shares": [[0.4, 0.3, 0.2, 0.1], [0.25] * 4],
        "rounds": rounds,
        "devices": devices,
    } | changes


@pytest.fixture
def show(browser, tmp_path):
    def show(report, width=1100):
        page = tmp_path / "report.html"
        page.write_text(render_report(report), encoding="utf-8")
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get(page.as_uri())
        # A blocked request or a malformed chart is logged.
        assert browser.get_log("browser") == []
        return browser.find_element(By.TAG_NAME, "body").text

    return show


def select(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def test_page_leads_with_the_score_and_the_saving(show):
    text = show(sample())
    for figure in ("91.25%", "91% on ONNX Runtime", "4 KB", "400 KB, 100 times", "100,000"):
        assert figure in text


def test_score_is_plotted_against_rounds_and_against_all_bytes_so_far(show, browser):
    show(sample())
    by_round, by_bytes = (select(chart, "circle") for chart in select(browser, "svg"))
    assert len(by_round) == len(by_bytes) == 10
    assert by_round[-1].get_attribute("textContent") == "20: 91%"
    assert by_bytes[-1].get_attribute("textContent") == "200 KB: 91%"
    assert by_round[0].rect["x"] < by_round[-1].rect["x"]
    assert by_round[0].rect["y"] > by_round[-1].rect["y"]


def test_bars_are_as_long_as_the_shares(show, browser):
    assert "kitchen 600 60.0%" in show(sample())

    def width(tooltip):
        return select(browser, f'[title="{tooltip}"]')[0].rect["width"]

    assert width("on: 450") / width("dim: 100") == pytest.approx(4.5, rel=0.03)
    assert width("Expert 1: 40.0%") / width("Expert 4: 10.0%") == pytest.approx(4, rel=0.03)


def test_users_text_stays_text_and_fits_a_phone(show, browser):
    devices = [{"name": MARKUP, "rows": 1, "labels": {MARKUP: 1}}]
    job = {"model": {"name": MARKUP}, MARKUP: MARKUP}
    texts = dict.fromkeys(("metric", "broker", "method", "curve_data", "weights_sha256"), MARKUP)
    assert MARKUP in show(sample(devices=devices, job=job, notes=[MARKUP], **texts), width=375)
    assert select(browser, "img, script") == []
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 375


@pytest.mark.parametrize("scores", [[None], [0.5], [2.0, 2.0], [float("nan"), -3e9, 1e-9]])
def test_baseline_with_few_or_odd_scores_still_renders(show, browser, scores):
    silent = {"up_bytes": 0, "down_bytes": 0}
    rounds = [
        {"round": n, "devices": 1, "seconds": 1, "score": score} | silent
        for n, score in enumerate(scores, 1)
    ]
    devices = [{"name": "all", "rows": 5, "labels": {}}]
    text = show(sample(metric="loss", rounds=rounds, devices=devices, expert_shares=[], **silent))
    assert "float32" not in text and "expert" not in text
    assert len(select(browser, "svg")) == (scores != [None])
