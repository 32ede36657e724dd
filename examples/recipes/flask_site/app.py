from flask import Flask, current_app

from cronroute import CronHandler, with_scope
from cronroute.stores import SQLiteStore

app = Flask(__name__)
handler = CronHandler(store=SQLiteStore("cron.db"), middleware=[with_scope(app.app_context)])


@handler.task("*/5 * * * *")
def refresh_prices():
    print("refreshing the prices of", current_app.name)
