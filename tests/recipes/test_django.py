import shutil
from pathlib import Path

import pytest

from tests.recipes.django_project import CONNECTION_STYLES, make_site, migrate

CHECKS = Path(__file__).with_name("django_checks.py")


@pytest.mark.parametrize("style", CONNECTION_STYLES)
def test_a_task_gets_a_working_connection_and_gives_it_back(sh, postgres, style):
    variables = make_site(sh, postgres.new_database(), default=style)
    shutil.copy(CHECKS, sh.folder)
    done = sh("python django_checks.py", DJANGO_SETTINGS_MODULE="mysite.settings", **variables)
    assert len(done.stdout.split()) == CHECKS.read_text().count("\ndef check_")


def test_the_recipe_under_the_command_line(sh, postgres):
    url = postgres.new_database()
    isolated = """
        @handler.task("* * * * * *", isolate=True, middleware=[with_scope(transaction.atomic)])
        def sign_up(ctx):
            User.objects.create(username=ctx.idempotency_key)
    """
    variables = make_site(sh, url, isolated, default="pool")
    migrate(sh)
    sh(
        "python -m django shell --settings mysite.settings"
        " -c \"User.objects.create(username='idle', last_login='2020-01-01T00:00Z')\""
    )
    server = sh.start("cronroute run mysite.cron", **variables)
    sh("cronroute fire mysite.cron clear_sessions", **variables)
    done = sh("cronroute rerun mysite.cron close_idle_accounts yesterday", **variables)
    assert "closed 1 accounts" in done.stderr
    server.wait_for(") succeeded in")
    server.terminate()
    assert server.wait() == 0
    assert "failed" not in server.text()
    active = postgres.sql("SELECT DISTINCT username = 'idle', is_active FROM auth_user", url=url)
    assert sorted(active) == [(False, True), (True, False)]


@pytest.mark.parametrize(
    ("imports", "loaded"), [("", False), ("import django.db", True)], ids=["absent", "no settings"]
)
def test_an_app_that_does_not_use_django_is_left_alone(sh, imports, loaded):
    sh.app(f"{imports}\nhandler.task(name='job')(lambda: print('django' in sys.modules))")
    assert sh("cronroute fire jobs job -q").stdout == f"{loaded}\n"
