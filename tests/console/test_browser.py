"""The demo's console in Chromium, with JavaScript switched off."""

import re

import httpx
import pytest

from tests.cli.conftest import SUREFOOT, run
from tests.cli.test_demo import demo, printed_token
from tests.support.server import Server
from tests.support.services import MissingService, find_program, wait_until

pytestmark = pytest.mark.long

# Without these, Chromium contacts its maker's servers as it starts.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def page():
    chromium = find_program("chromium", "chromium")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        raise MissingService("playwright is not installed (the dev extra has it)") from None
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(java_script_enabled=False)
        page.set_default_timeout(60_000)
        yield page
        browser.close()


def follow(page, role, name):
    page.get_by_role(role, name=name).first.click()


def test_the_printed_invoice_is_found_resumed_and_paid(page, tmp_path):
    with demo(tmp_path) as server:
        lines = re.findall(r"^  (\S.*)", server.log.replace("\\\n", ""), re.MULTILINE)
        (pay,) = [line for line in lines if '"lost"' in line]
        assert "IDEMPOTENT_OUTCOME_UNKNOWN" in run("sh", "-c", f"{lines[0]}\n{pay}").stdout
        assert page.goto(f"{server.url}/ops/").status == 403

        page.goto(re.search(r"console: (\S+)", server.log)[1])
        assert page.locator("h1").inner_text() == "1 operation needs a person"
        follow(page, "link", "invoices.pay")
        follow(page, "link", "Resume with its result")
        page.locator("textarea").fill("not JSON")
        follow(page, "button", "Yes")
        alert, form = page.get_by_role("alert"), page.locator("form")
        assert alert.bounding_box()["width"] == form.bounding_box()["width"]
        follow(page, "link", "No, go back")
        follow(page, "link", "Resume and run it again")
        # The last step is taken by keyboard.
        page.get_by_role("button", name="Yes").press("Enter")
        page.get_by_text("It succeeded").wait_for()
        page.set_viewport_size({"width": 360, "height": 720})
        assert page.locator("pre").last.evaluate("e => getComputedStyle(e).whiteSpace") == "pre"
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        invoice = re.search(r'"id": "(\w+)"', page.locator("pre").last.inner_text())[1]
        headers = {"Authorization": f"Bearer {printed_token(server)}"}
        paid = httpx.get(f"{server.url}/v1/invoices/{invoice}", headers=headers, timeout=60)
        assert paid.json()["data"]["status"] == "PAID"
        assert server.log.count("Provider: charged") == 1


def test_a_key_is_released_and_a_limit_is_reset_on_a_phone(page, small, sqlite_url):
    small.leave_key_unknown()
    assert [small.send("/v1/reports", key).status_code for key in "ab"] == [200, 429]
    page.set_viewport_size({"width": 360, "height": 720})
    command = [SUREFOOT, "console", "--port", "{port}", "--database", sqlite_url]
    with Server(command=command) as server:
        page.goto(wait_until(lambda: re.search(r"http\S+", server.log), 60, "No URL")[0])
        follow(page, "link", "Release")
        follow(page, "button", "Yes, release it")
        page.get_by_text("You released the key").wait_for()
        assert small.send().status_code == 200

        follow(page, "link", "Limits")
        page.get_by_label("Caller", exact=True).fill("ana")
        page.keyboard.press("Enter")
        follow(page, "link", "Reset these counts")
        # The table fits the screen only if the browser has accepted the stylesheet.
        assert page.locator("td").first.evaluate("e => getComputedStyle(e).display") == "block"
        follow(page, "button", "Yes, reset them")
        page.get_by_text("You reset the counts").wait_for()
        wait_until(lambda: small.send("/v1/reports", "b").status_code == 200, 60, "Still limited")


def test_a_key_is_looked_up_and_released_without_appearing_in_a_url(page, small, sqlite_url):
    key, urls = "a-private-key", []
    small.send(key=key, failure=RuntimeError("It hung up."))
    page.on("request", lambda request: urls.append(request.url))
    command = [SUREFOOT, "console", "--port", "{port}", "--database", sqlite_url]
    with Server(command=command) as server:
        page.goto(wait_until(lambda: re.search(r"http\S+", server.log), 60, "No URL")[0])
        follow(page, "link", "Keys")
        page.get_by_label("Key, as the client sent it").fill(key)
        page.get_by_label("Caller", exact=True).fill("ana")
        follow(page, "button", "Look up")
        page.get_by_text("Derived key").wait_for()
        page.get_by_text("Release…").click()
        page.get_by_text("look up the derived key").wait_for()
        assert key not in page.get_by_role("link", name="No, go back").get_attribute("href")
        follow(page, "button", "Yes, release it")
        page.get_by_text("You released the key").wait_for()
    assert small.send(key=key).status_code == 200
    assert not [url for url in urls if key in url]
