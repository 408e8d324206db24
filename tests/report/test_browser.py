"""The pages in a real browser. .ci/report has one, and allows no skips."""

import io
import shutil
from importlib.util import find_spec

import numpy as np
import pytest

import sample_reports as reports
from ortkit.report.html import render
from ortkit.timing.ratio import Ratio

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(
    not (CHROMIUM and all(map(find_spec, ("playwright", "matplotlib", "jinja2")))),
    reason="needs Chromium on PATH, playwright and the report extra",
)

PHONE, PAPER, DESKTOP = 360, 740, 1200

LAYOUT_FAULTS = """() => {
    const faults = [], page = document.documentElement;
    if (page.scrollWidth > page.clientWidth) faults.push("the page scrolls sideways");
    for (const chart of document.querySelectorAll("svg")) {
        const frame = chart.getBoundingClientRect();
        if (12 * frame.width / chart.viewBox.baseVal.width < 9.5) faults.push("small text");
        const texts = [...chart.querySelectorAll("text")];
        texts.forEach((text, index) => {
            const a = text.getBoundingClientRect();
            const beyond = Math.max(
                frame.left - a.left, a.right - frame.right,
                frame.top - a.top, a.bottom - frame.bottom
            );
            if (beyond > 2) faults.push(`${text.textContent} is cut off`);
            for (const other of texts.slice(0, index)) {
                const b = other.getBoundingClientRect();
                if (a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom)
                    faults.push(`${text.textContent} overlaps ${other.textContent}`);
            }
        });
    }
    return faults;
}"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-quic", "--disable-lcd-text"]
        )


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report's page, and gives the tab and the addresses that it went on to ask for."""

    def visit(report, **settings):
        file, requests = tmp_path / "report.html", []
        file.write_text(render(report), encoding="utf-8")
        tab = browser.new_page(offline=True, **settings)
        tab.on("request", lambda request: request.url == file.as_uri() or requests.append(request))
        tab.goto(file.as_uri())
        return tab, requests

    yield visit
    for context in browser.contexts:
        context.close()


@pytest.mark.parametrize("make", reports.EVERY_KIND)
def test_charts_are_drawn_with_nothing_loaded_and_no_script_run(make, visit):
    # Without the policy, so that the escaping has to stand by itself.
    tab, requests = visit(make(reports.MARKUP), bypass_csp=True)
    assert requests == []
    assert tab.evaluate("window.ran") is None
    assert tab.locator("script, img").count() == 0
    assert reports.MARKUP in tab.locator("header").inner_text()
    assert reports.MARKUP in tab.title()

    charts = tab.locator("svg").all()
    assert len(charts) >= 2
    assert all(has_colour(chart.screenshot()) for chart in charts)


def has_colour(png):
    """Axes and text are greys, so only a chart's marks have any."""
    from matplotlib.image import imread

    saturation = np.ptp(imread(io.BytesIO(png))[..., :3], axis=2)
    return np.sum(saturation > 0.55) > 20


@pytest.mark.parametrize("policy", [True, False])
def test_the_policy_would_stop_markup_that_got_through(policy, visit, tmp_path):
    (tmp_path / "beside.css").write_text("h1 { display: none }")
    tab, _ = visit(reports.stopped(reports.bench), bypass_csp=not policy)
    tab.evaluate("""() => new Promise(done => {
        const [script, link] = ["script", "link"].map(tag => document.createElement(tag));
        script.textContent = "window.ran = 1";
        Object.assign(link, {rel: "stylesheet", href: "beside.css", onload: done, onerror: done});
        document.head.append(script, link);
    })""")
    assert tab.evaluate("!window.ran") is policy
    assert tab.locator("h1").is_visible() is policy


def crowded_tuning():
    others = (reports.candidate(f"try {n}", "dropped", 3 + n % 17 / 5 + n / 90) for n in range(60))
    return reports.tune(candidates=(*reports.tune().candidates, *others), max_p99_ms=1234.5)


def extreme_results():
    samples = ([0.5], [0, 0], [0.00012, 0.00013], [*reports.around(1), 9e4], [1e-3, 2e5], [98765.4])
    return tuple(reports.result(each, f"scenario{n}") for n, each in enumerate(samples))


def extreme_rows():
    ratios = (Ratio(1, 0.99, 1.01), Ratio(0.002, 0.001, 0.003), Ratio(400, None, None))
    return tuple(reports.row(f"case {n}", ratio) for n, ratio in enumerate(ratios))


HARD_CASES = {
    "64 sizes": lambda: reports.bench(results=reports.batches(range(1000, 65000, 1000))),
    "extreme times": lambda: reports.bench(results=extreme_results()),
    "extreme ratios": lambda: reports.compare(rows=extreme_rows()),
    "64 candidates": crowded_tuning,
    **{
        f"{make.__name__}, {kind} names": lambda make=make, name=name: make(name)
        for make in reports.EVERY_KIND
        for kind, name in {"wide": "W" * 300, "unusual": reports.UNUSUAL * 9}.items()
    },
}


@pytest.mark.parametrize("case", HARD_CASES)
def test_no_text_overlaps_or_is_cut_off_at_any_width(case, visit):
    tab, _ = visit(HARD_CASES[case]())
    for media, width in (
        ("screen", PHONE),
        ("screen", PAPER),
        ("screen", DESKTOP),
        ("print", PAPER),
    ):
        tab.emulate_media(media=media)
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate(LAYOUT_FAULTS) == [], (media, width)
