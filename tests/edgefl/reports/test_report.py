import json
import re

import pytest
from selenium.webdriver.common.by import By

from edgefl.reports import read_report
from edgefl.reports.comparison import render_comparison
from edgefl.reports.report import notebook_html, render_report
from edgefl_models.errors import EdgeflError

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
    def show(report, width=1100, render=render_report):
        page = tmp_path / "report.html"
        page.write_text(render(report), encoding="utf-8")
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
    for figure in ("91.25%", "91% on ONNX Runtime", "4.0 kB", "400.0 kB, 100 times", "100,000"):
        assert figure in text


def test_score_is_plotted_against_rounds_and_against_all_bytes_so_far(show, browser):
    show(sample())
    by_round, by_bytes = (select(chart, "circle") for chart in select(browser, "svg"))
    assert len(by_round) == len(by_bytes) == 10
    assert by_round[-1].get_attribute("textContent") == "Validation accuracy, round 20: 91%"
    assert by_bytes[-1].get_attribute("textContent") == "Validation accuracy, 200.0 kB: 91%"
    assert by_round[0].rect["x"] < by_round[-1].rect["x"]
    assert by_round[0].rect["y"] > by_round[-1].rect["y"]


def test_bars_are_as_long_as_the_shares(show, browser):
    assert "kitchen 600 60.0%" in show(sample())

    def width(tooltip):
        return select(browser, f'[title="{tooltip}"]')[0].rect["width"]

    assert width("on: 450") / width("dim: 100") == pytest.approx(4.5, rel=0.03)
    assert width("Expert 1: 40.0%") / width("Expert 4: 10.0%") == pytest.approx(4, rel=0.03)


@pytest.mark.parametrize(
    "render", [render_report, lambda report: render_comparison({MARKUP: report, "b": sample()})]
)
def test_users_text_stays_text_and_fits_a_phone(show, browser, render):
    devices = [{"name": MARKUP, "rows": 1, "labels": {MARKUP: 1}}]
    job = {"model": {"name": MARKUP}, MARKUP: MARKUP}
    texts = dict.fromkeys(("metric", "broker", "method", "curve_data", "weights_sha256"), MARKUP)
    report = sample(devices=devices, job=job, notes=[MARKUP], traffic_note=MARKUP, **texts)
    assert MARKUP in show(report, width=375, render=render)
    assert MARKUP in select(browser, "circle")[0].get_attribute("textContent")
    assert select(browser, "img, script") == []
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 375


@pytest.mark.parametrize("scores", [[None], [0.5], [2.0, 2.0], [float("nan"), -3e38, 1e-9]])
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


def test_note_on_traffic_replaces_the_comparison_with_float32():
    page = render_report(sample(traffic_note="Activations count too."))
    assert "Activations count too." in page and "float32" not in page


def test_report_in_a_notebook_has_its_charts_and_restyles_nothing_around_it(show, browser):
    notebook = (
        '<!doctype html><meta charset="utf-8"><style>.cell td {{ background: red }}</style>'
        '<div class="cell" id="own" style="width: 500px">'
        '<h1>Mine</h1><p class="page bar">x</p><svg><rect/></svg>'
        '<table><tr><td>1</td></tr></table></div><div class="cell">{}</div>'
    )
    styles = """return [...document.querySelectorAll("#own *")].map((element) => {
        const style = getComputedStyle(element);
        return [...style].map((name) => style.getPropertyValue(name));
    })"""
    show("", render=notebook.format)
    alone = browser.execute_script(styles)
    assert "91.25%" in show(notebook_html(sample()), render=notebook.format)
    assert browser.execute_script(styles) == alone
    charts = select(browser, ".edgefl-report svg")
    assert len(charts) == 2 and charts[0].rect["y"] == charts[1].rect["y"]
    cell = select(browser, ".edgefl-report td")[0]
    assert cell.value_of_css_property("background-color") == "rgba(0, 0, 0, 0)"


def moving(factor, **changes):
    """The sample, with so many times its bytes."""
    moved = {"up_bytes": 4000 * factor, "down_bytes": 6000 * factor}
    return sample(rounds=[entry | moved for entry in sample()["rounds"]], **moved, **changes)


@pytest.mark.parametrize(("factors", "log"), [((1, 2, 3), False), ((1, 10, 100), True)])
def test_runs_share_charts_with_a_log_scale_where_bytes_differ_widely(show, browser, factors, log):
    runs = {f"times {factor}": moving(factor) for factor in factors}
    text = show(runs, render=render_comparison)
    assert "times 1 91.25% federated 3 20 4.0 kB 6.0 kB 200.0 kB 21.0 kB 41 s" in text
    assert ("log scale" in text) == log
    by_round, by_bytes = select(browser, "svg")
    assert len(select(by_round, ".curve")) == 3
    first, second, third = (dot.rect["x"] for dot in select(by_bytes, "circle:last-child"))
    assert second - first == pytest.approx(third - second, abs=1) and second > first + 50


def test_baseline_is_a_level_among_the_bytes(show, browser):
    show({"a": moving(1), "b": moving(100), "central": moving(0)}, render=render_comparison)
    by_round, by_bytes = select(browser, "svg")
    assert select(by_round, ".reference") == []
    left, right = select(by_bytes, ".reference circle")
    assert left.rect["y"] == right.rect["y"] == select(by_bytes, ".curve-0 circle")[-1].rect["y"]
    assert "Nothing is sent" in show({"central": moving(0)}, render=render_comparison)


@pytest.mark.parametrize("other", [{"metric": "f1"}, {"curve_data": "test"}])
def test_runs_measured_differently_share_no_chart_and_no_table(show, browser, other):
    runs = {"a": sample(), "b": sample(**other), "c": sample()}
    assert "not measured alike" in show(runs, render=render_comparison)
    assert [len(select(chart, ".curve")) for chart in select(browser, "svg")] == [2, 2, 1, 1]
    names = [[cell.text for cell in select(t, "td:first-child")] for t in select(browser, "table")]
    assert names == [["a", "c"], ["b"]]


def test_comparison_warns_of_different_test_files():
    a, b = (sample(job={"data": {"test": name}}) for name in ("a.csv", "b.csv"))
    assert "differ in data.test" in render_comparison({"a": a, "b": b})
    assert "differ in" not in render_comparison({"a": a, "again": a})


def test_report_is_read_whole_from_its_folder_or_its_file(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(report := sample(later_key=1)))
    assert read_report(tmp_path) == read_report(tmp_path / "report.json") == report


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "damaged"),
        ("[]", "not a report"),
        (json.dumps(sample())[:-9], "damaged"),
        (json.dumps(sample(rounds=[{"round": "one"}])), "rounds[0].round"),
        ('{"format": 1, "model": "an audit"}', "not a report"),
        ('{"format": 2}', "newer edgefl"),
    ],
    ids=["missing", "empty", "list", "cut", "wrong type", "audit", "newer"],
)
def test_unreadable_report_is_named_with_the_cause(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "report.json").write_text(text)
    with pytest.raises(EdgeflError, match=re.escape(cause)) as refusal:
        read_report(tmp_path)
    assert str(tmp_path / "report.json") in str(refusal.value)
