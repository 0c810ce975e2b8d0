"""Trains the digits example without and with bugs, and photographs the GradGuard tab."""

import argparse
import io
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from dashboard.viewing import chromium, open_tab, tensorboard  # noqa: E402


def train(bug: str, folder: str) -> None:
    options = [f"--model.bug={bug}", f"--trainer.default_root_dir={folder}", "--trainer.enable_progress_bar=false"]
    # From the root, so that the finding shows a relative path.
    subprocess.run([sys.executable, "examples/digits.py", "fit", *options], cwd=ROOT, check=True)


def photograph(logs: Path, theme: str) -> bytes:
    with tensorboard(logs) as address, chromium() as browser:
        page = browser.new_page(viewport={"width": 1200, "height": 760}, device_scale_factor=1.5, color_scheme=theme)
        tab = open_tab(page, address)
        tab.get_by_text("ended at step").nth(3).wait_for()
        tab.get_by_label("Run", exact=True).select_option("version_2")
        tab.get_by_role("img").wait_for()
        return page.screenshot(animations="disabled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bug", default="detached_features")
    parser.add_argument("--theme", choices=["light", "dark"], default="light")
    parser.add_argument("--output", type=Path, default=ROOT / "docs/images/tab.png")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # The last is shown; the others are for the overview.
        for bug in ("null", "shuffled_labels", arguments.bug):
            train(bug, folder)
        picture = Image.open(io.BytesIO(photograph(Path(folder, "lightning_logs"), arguments.theme)))
    picture.convert("RGB").save(arguments.output, optimize=True)


if __name__ == "__main__":
    main()
