import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.results.invented import estimate, eventful, night, record, store

HOSTILE = "</script><script>document.title='run'</script><a href='x'>%{y}</a>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=[*QUIET, "--disable-gpu"]).new_page()
        page.set_default_timeout(90_000)
        yield page


def test_a_browser_draws_every_chart_with_no_error_no_request_and_no_markup_of_the_users(cli, page):
    winners = eventful(Path("r"), study="<script>")
    odd = record(case=HOSTILE, study=HOSTILE, winner=True, baseline_ms=1.0, knobs={HOSTILE: HOSTILE})
    store(Path("r"), [odd, record(status="fault", reason=HOSTILE), estimate(case="unmeasured", winner=True)])
    store(Path("r"), night([*winners, odd], 30, {winners[2].case: 1.08}))
    assert cli("report r --out page.html").status == 0

    problems, requests, address = [], [], Path("page.html").resolve().as_uri()
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    page.select_option("#searched", "copy m=512 n=4096 k=4096")
    page.select_option("#benched", HOSTILE)

    drawn = {}
    for chart in page.locator(".chart:visible").all():
        chart.locator(".point, .hm image").first.wait_for(state="attached")
        drawn[chart.locator(".gtitle .line").first.text_content()] = chart.text_content()
    assert list(drawn) == [
        *("Winners against their baselines", "ESTIMATED, not measured: Winners against the roofline"),
        *("Roofline", "ESTIMATED, not measured: Roofline"),
        *("The search's progress", "Each knob's effect", "Speed by tile (m x n x k) and stages"),
        *("Why variants failed", "Night by night", f"History of {HOSTILE}"),
    ]
    assert "copy m=512" in drawn["The search's progress"]
    assert all(word in drawn["Night by night"] for word in ("suspect", "slower", "wrong", "slow machine"))
    assert (problems, requests) == ([], [address])
    assert page.locator("h1").text_content() == f"{HOSTILE}, study, <script>"
    assert page.locator(".chart a[*|href], td a, h1 *").count() == 0


def test_a_damaged_file_is_named_on_the_page_and_a_case_with_no_winner_too(cli):
    store(Path("r"), [record(status="build-failed", time_ms=None)])
    Path("r/cut.parquet").write_text("PAR1")
    ran = cli("report r --out page.html")
    text = Path("page.html").read_text()
    assert (ran.status, ran.err.count("cut.parquet")) == (0, 1)
    assert "cut.parquet is damaged" in text
    assert "With no winner: gemm m=1." in text
