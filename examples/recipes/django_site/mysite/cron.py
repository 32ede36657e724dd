import os

import django
from django.apps import apps

from cronroute import CronHandler
from cronroute.stores import PostgresStore

if not apps.ready:  # gunicorn and manage.py have done this already, and `cronroute` hasn't
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
    django.setup()

handler = CronHandler(store=PostgresStore(os.environ["DATABASE_URL"], namespace="mysite"))
handler.discover("mysite.tasks")
