"""Makes the Django recipe a whole project, on a database of the test's own."""

import shutil
import textwrap
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

RECIPE = Path(__file__).parents[2] / "examples" / "recipes" / "django_site"
CONNECTION_STYLES = {
    "default": {},
    "persistent": {"CONN_MAX_AGE": None},
    "pool": {"OPTIONS": {"pool": True}},
    "checked_pool": {"OPTIONS": {"pool": True}, "CONN_HEALTH_CHECKS": True},
}


def make_site(sh, url, tasks="", *, default="default"):
    """Write the project, and return the variables that its commands need.

    It has one database alias for each connection style, and `tasks` follow the recipe's own.
    """
    shutil.copytree(RECIPE, sh.folder, dirs_exist_ok=True)
    parts = conninfo_to_dict(url)
    base = {"ENGINE": "django.db.backends.postgresql", "NAME": parts["dbname"]}
    base |= {name.upper(): parts[name] for name in ("host", "port", "user")}
    styles = {**CONNECTION_STYLES, "default": CONNECTION_STYLES[default]}
    databases = {alias: base | style for alias, style in styles.items()}
    apps = [f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")]
    sh.write("mysite/__init__.py")
    sh.write(
        "mysite/settings.py",
        f"""
        SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = "test", ["*"], "mysite.urls"
        INSTALLED_APPS = {apps}
        DATABASES = {databases}
        """,
    )
    sh.write(
        "mysite/urls.py",
        """
        from django.db import connection
        from django.http import HttpResponse
        from django.urls import path

        def backend(request):
            with connection.cursor() as cursor:
                return HttpResponse(str(cursor.execute("SELECT pg_backend_pid()").fetchone()[0]))

        urlpatterns = [path("", backend)]
        """,
    )
    sh.write(
        "mysite/wsgi.py",
        """
        import os
        from django.core.wsgi import get_wsgi_application

        os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
        application = get_wsgi_application()
        """,
    )
    with (sh.folder / "mysite/tasks.py").open("a") as file:
        file.write(textwrap.dedent(tasks))
    return {"DATABASE_URL": url}


def migrate(sh):
    sh("python -m django migrate --settings mysite.settings")
