"""The Temporal web UI, in headless Chromium."""

import json
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from examples import support
from onceward.runtime import connection
from onceward.runtime.settings import Settings
from onceward.testing import call
from tests.support import outcomes, program

PROMPT = "Tell **them** about A-1001."
BODY = "`[click](http://localhost/x)` <b>now</b> ![i](http://localhost/i)"


def test_the_ui_tells_the_story_and_can_approve(onceward):
    script = [
        call("get_order", order_id="A-1001"),
        call("send_email", to="a", subject="b", body=BODY),
        "Sent.",
    ]
    run = onceward.start(support.agent, PROMPT, script)
    waiting = run.pending()["id"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.set_default_timeout(60_000)
        page.route(lambda url: urlsplit(url).hostname != "localhost", lambda route: route.abort())
        page.goto(connection.ui_link(onceward.temporal, Settings(), run.run.id))
        expect(page.get_by_text('get_order \u2022 `{"order_id": "A-1001"}`')).to_be_visible()

        page.get_by_role("tab", name="User Metadata").click()
        summary, details = (page.frame_locator("iframe").nth(n).locator("body") for n in (0, -1))
        expect(summary).to_contain_text(PROMPT)
        expect(details).to_contain_text(f"onceward approve {waiting}")
        expect(details).to_contain_text("<b>now</b> ![i](http://localhost/i)")
        expect(details.locator("a, img, b")).to_have_count(0)

        page.get_by_role("button", name="More Actions").click()
        page.get_by_role("menuitem", name="Send a Signal").click()
        dialog = page.locator("dialog[open]")
        dialog.get_by_role("button", name="Select a signal").click()
        page.get_by_role("option", name="approve").click()
        dialog.locator(".cm-content").fill(json.dumps(waiting))
        dialog.get_by_role("button", name="Submit").click()
        run.until(lambda status: status["state"] == "done")
    assert outcomes(run) == ["ok", "ok"]
