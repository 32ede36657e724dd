"""The example app in which customers type schedules, on real workers and in a real browser."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx
import pytest
from playwright.sync_api import expect

from tests.hosts.web.support import chromium_only, real_browser
from tests.servers import HOST, free_port, wait_until

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.programs


@contextmanager
def workers(folder, count, **settings):
    """The app's address, once every worker is up. They write to app.log."""
    port, log = free_port(), folder / "app.log"
    command = [sys.executable, "-m", "uvicorn", "examples.customer_schedules.app:app"]
    command += ["--port", str(port), "--workers", str(count)]
    env = os.environ | {"PYTHONPATH": str(ROOT), "DATABASE_URL": ""} | settings
    env["UVICORN_TIMEOUT_WORKER_HEALTHCHECK"] = "60"  # uvicorn 0.36 would refuse it as an option
    with (
        log.open("a") as output,
        subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output) as server,
    ):
        try:
            wait_until(lambda: log.read_text().count("startup complete") == count, "the workers")
            wait_until(lambda: "Uvicorn running" in log.read_text(), "the port")
            yield f"http://{HOST}:{port}"
        finally:
            server.send_signal(signal.SIGINT)
    assert "Traceback" not in log.read_text(), log.read_text()


def runs_once_per_instant(folder, **settings):
    def sent(name):
        found = re.findall(rf"sent 'customer-1/{name}' for (\S+)", (folder / "app.log").read_text())
        return [datetime.fromisoformat(each).timestamp() for each in found]

    with (
        workers(folder, 3, SHORTEST_GAP_SECONDS="1", **settings) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=30) as client,
    ):
        names = "kept", "paused", "deleted"
        for name in names:
            draft = {"name": name, "schedule": "* * * * * *", "timezone": "Asia/Tokyo"}
            client.put("/schedules", json=draft).raise_for_status()
        wait_until(lambda: all(len(sent(name)) >= 2 for name in names), "two runs of each")
        client.patch("/schedules", json={"name": "paused", "paused": True}).raise_for_status()
        client.delete("/schedules", params={"name": "deleted"}).raise_for_status()
        changed_at = time.time()
        wait_until(lambda: max(sent("kept")) > changed_at + 2, "later runs")
        assert max(sent("paused") + sent("deleted")) <= changed_at
        client.patch("/schedules", json={"name": "paused", "paused": False}).raise_for_status()
        wait_until(lambda: max(sent("paused")) > changed_at, "a run after the pause")
    assert all(len(sent(name)) == len(set(sent(name))) for name in names)


@pytest.mark.programs
def test_three_workers_on_sqlite(tmp_path):
    runs_once_per_instant(tmp_path)
    assert (tmp_path / "schedules.db").exists()


def test_three_workers_on_postgres(tmp_path, postgres):
    runs_once_per_instant(tmp_path, DATABASE_URL=postgres.new_database())
    assert not (tmp_path / "schedules.db").exists()


def test_a_customer_types_saves_pauses_and_deletes_one(tmp_path):
    name = "<img src=x> & ../50% é?"
    just_past = datetime.now(ZoneInfo("Europe/Berlin")) - timedelta(minutes=30)
    with workers(tmp_path, 1) as url, real_browser() as browser:
        page = browser.new_page(timezone_id="Europe/Berlin")
        page.goto(url)
        preview, saved = page.get_by_role("status"), page.get_by_role("listitem")

        def click(text):
            page.get_by_role("button", name=text).click()

        page.get_by_label("Name").fill(name)
        for typed, message in [
            ("*/2 * * * *", "Leave at least 0:05:00"),
            ("@at 2020-01-01T09:00", "That time has passed"),
            (f"@at {just_past:%Y-%m-%dT%H:%M}", "That time has passed. Choose a later one."),
            ("0 9 * * <b>", "Use 0-7 or SUN-SAT"),
        ]:
            page.get_by_label("Schedule").fill(typed)
            click("Save")
            expect(preview).to_contain_text(message)
        expect(preview.locator("mark")).to_have_text("<b>")
        expect(saved).to_have_count(0)

        page.get_by_label("Schedule").fill("30 8 * * MON")
        expect(preview).to_contain_text(re.compile(r"Monday.*(\s+Mon .*, 08:30:00){3}"))
        click("Save")
        expect(saved.locator("strong")).to_have_text(name)
        click("Pause")
        expect(saved).to_contain_text("Paused")
        page.reload()
        click("Edit")
        expect(page.get_by_label("Time zone")).to_have_value("Europe/Berlin")
        page.get_by_label("Schedule").fill("0 7 * * FRI")
        click("Save")
        expect(saved).to_contain_text(re.compile(r"Friday.*\s+Paused"))
        click("Resume")
        expect(saved).to_contain_text("Next: Fri")
        assert page.locator("img, b").count() == 0

        page.get_by_label("Name").fill(name)
        page.get_by_label("Schedule").fill("0 6 * * SAT")
        click("Save")
        expect(preview).to_contain_text("You already have a report called")
        expect(saved).to_contain_text("Friday")
        click("Pause")
        expect(saved).to_contain_text("Paused")
        click("Edit")
        page.get_by_label("Name").fill("renamed")
        click("Save")
        expect(saved.locator("strong")).to_have_text(["renamed"])
        expect(saved).to_contain_text("Paused")

        page.get_by_label("Name").fill("second")
        page.route("**/schedules", lambda route: route.abort(), times=1)
        click("Save")
        expect(preview).to_contain_text("That didn't work")
        click("Save")
        expect(preview).to_have_text("Saved “second”.")
        expect(saved).to_have_count(2)
        saved.first.get_by_role("button", name="Delete").click()
        expect(saved.locator("strong")).to_have_text(["second"])


@pytest.mark.programs
@chromium_only
def test_a_double_click_deletes_one_report(tmp_path):
    with workers(tmp_path, 1) as url, real_browser() as browser:
        page = browser.new_page()
        for name in "first", "second":
            draft = {"name": name, "schedule": "@daily", "timezone": "UTC"}
            page.request.put(f"{url}/schedules", data=draft)
        page.goto(url)
        saved = page.get_by_role("listitem")
        saved.first.get_by_role("button", name="Delete").hover()
        deletions = []
        page.on("request", lambda sent: sent.method == "DELETE" and deletions.append(sent))
        for count in (1, 2):  # a double click, whose second half comes after the list has changed
            page.mouse.down(click_count=count)
            page.mouse.up(click_count=count)
            expect(saved).to_have_count(1)
        page.reload()
        expect(saved.locator("strong")).to_have_text(["second"])
        assert len(deletions) == 1
