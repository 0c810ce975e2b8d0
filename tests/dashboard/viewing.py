"""Starts TensorBoard on loopback, and Chromium to look at it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
PATIENCE = 60


@contextmanager
def tensorboard(logs, *options):
    """Yields the address, which ends in a slash."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", str(logs), "--host", "127.0.0.1", "--port", "0"]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        with output.open("w") as file:
            server = subprocess.Popen(
                [*command, "--reload_interval", "1", *options], stderr=file, env={**os.environ, "TMPDIR": folder}
            )
        try:
            deadline = time.monotonic() + PATIENCE
            while not (match := re.search(r"TensorBoard \S+ at (http\S+) ", output.read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"TensorBoard did not start:\n{output.read_text()}")
                time.sleep(0.05)
            yield match[1]
        finally:
            server.send_signal(signal.SIGTERM)
            server.wait()


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-quic", "--disable-lcd-text"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)
        try:
            yield browser
        finally:
            browser.close()


def open_tab(page, address):
    """Returns the frame that holds the tab."""
    page.set_default_timeout(PATIENCE * 1000)
    page.goto(f"{address}#gradguard")
    return page.frame_locator("iframe[src*=gradguard]")


def open_alone(page, address, fragment=""):
    """The tab without TensorBoard's own page around it, which takes seconds to load."""
    page.set_default_timeout(PATIENCE * 1000)
    page.goto(f"{address}data/plugin_entry.html?name=gradguard{fragment}")
    return page
