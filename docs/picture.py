"""Draws the README's chart from a results folder: python docs/picture.py results docs/winners.png

It needs the dev extra, and chromium on PATH.
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from tmabench import charts
from tmabench.results.table import load_some

WIDTH = 980


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("out")
    parser.add_argument("--case", help="only cases with these words, or that match this pattern")
    arguments = parser.parse_args()
    trials = load_some(Path(arguments.folder), arguments.case)
    figure = charts.winners(trials).update_layout(width=WIDTH)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(device_scale_factor=1.5)
        page.set_content(figure.to_html(config={"staticPlot": True}))
        page.locator(".svg-container").screenshot(path=arguments.out)


if __name__ == "__main__":
    main()
