"""Take the README's two pictures of a sweep: its report, and its table in MLflow.

python scripts/screenshots.py SWEEP [-o docs]

Run it in the folder that the sweep was started from. It needs Chromium and the `dev` extra.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

COMMAND = [sys.executable, "-m", "tinydiffusion"]
WIDTH, HEIGHT, MARGIN = 1280, 2400, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep")
    parser.add_argument("-o", "--out", type=Path, default=Path(__file__).parents[1] / "docs")
    args = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
        page.set_default_timeout(120_000)
        picture_report(page, args.sweep, args.out / "report.png")
        picture_table(page, args.sweep, args.out / "mlflow.png")


def picture_report(page: Page, sweep: str, file: Path) -> None:
    """From the answer down to the first workload's plots."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*COMMAND, "report", sweep, "-o", folder], check=True)
        page.goto(Path(folder, "report.html").as_uri())
        save_down_to(page, ".workload .plots >> nth=0", file)


def picture_table(page: Page, sweep: str, file: Path) -> None:
    with subprocess.Popen([*COMMAND, "ui", sweep], stdout=subprocess.PIPE, text=True) as ui:
        try:
            link = next((line for line in ui.stdout or () if line.startswith("http")), None)
            if link is None:
                sys.exit("tinydiffusion ui printed no link.")
            page.goto(link.strip())
            page.locator(".ag-row [col-id^=metrics]").first.wait_for()
            page.wait_for_timeout(1000)  # its rows slide into place
            save_down_to(page, ".ag-center-cols-container .ag-row-last", file)
        finally:
            ui.terminate()


def save_down_to(page: Page, selector: str, file: Path) -> None:
    bottom = page.locator(selector).evaluate("last => last.getBoundingClientRect().bottom")
    page.screenshot(path=file, clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom + MARGIN})
    print(file)


if __name__ == "__main__":
    main()
