import os

import pytest
from dashboard.viewing import CHROMIUM, PATIENCE, chromium
from playwright.sync_api import expect

expect.set_options(timeout=PATIENCE * 500)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH")
    assert CHROMIUM, "there is no Chromium on the PATH"
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Its console must stay clean, apart from what TensorBoard's own page says, and from a server that has ended."""
    complaints = []

    def note(message):
        if "gradguard" in message.location["url"] and "net::ERR_" not in message.text:
            complaints.append(message.text)

    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    page.on("console", note)
    page.on("pageerror", lambda error: complaints.append(str(error)))
    yield page
    page.close()
    assert complaints == []
