import asyncio
import re

from cronroute import CronHandler, Task
from cronroute.hosts.web import create_app
from cronroute.stores.protocol import Change, Scan
from tests.hosts.web.support import TOKEN, client_of, nothing
from tests.support import Link, virtual

ROWS = [Scan("web-sessions/", "web-sessions/~", 10, False)]


def replica(store):
    handler = CronHandler({"sync": Task(nothing, "0 * * * *")}, store=store)
    return create_app(handler, token=TOKEN)


async def sign_in(app):
    """A client with a copy of the session's cookie, which no reply can delete."""
    response = await client_of(app).post("/sign-in", data={"token": TOKEN})
    headers = {"Cookie": response.headers["set-cookie"].partition(";")[0]}
    page = await client_of(app, headers=headers).get("/")
    return headers | {"X-CSRF-Token": re.search(r'name="csrf" value="(\w+)"', page.text)[1]}


async def sign_out(app, session):
    form = {"csrf": session["X-CSRF-Token"]}
    assert (await client_of(app).post("/sign-out", data=form, headers=session)).status_code == 303


async def answers(app, session):
    routes = [("GET", "/"), ("GET", "/tasks"), ("GET", "/runs"), ("POST", "/fire?task=sync")]
    client = client_of(app, headers=session)
    return [(await client.request(*route)).status_code for route in routes]


@virtual
async def test_sign_out_ends_a_copied_cookie_on_every_replica_and_no_other_session():
    store = Link()
    here, there = replica(store), replica(store)
    ended, other = await sign_in(here), await sign_in(here)
    assert await answers(there, ended) == [200] * 4
    await sign_out(here, ended)
    assert await answers(here, ended) == await answers(there, ended) == [401] * 4
    assert await answers(there, other) == [200] * 4
    await asyncio.sleep(12 * 3600 - 5)
    assert await answers(there, ended) == [401] * 4
    assert len((await store.scan(ROWS))[0]) == 1
    await asyncio.sleep(120)
    assert await store.scan(ROWS) == [[]]


@virtual
async def test_without_a_store_it_ends_in_this_process():
    app = replica(None)
    session = await sign_in(app)
    await sign_out(app, session)
    assert await answers(app, session) == [401] * 4


@virtual
async def test_through_an_outage_the_page_shows_and_a_sign_out_is_not_lost():
    store = Link()
    here, there = replica(store), replica(store)
    store.down = True
    session = await sign_in(here)
    assert await answers(there, session) == [200, 503, 503, 503]
    assert (await client_of(here).get("/explain?cron=@daily", headers=session)).status_code == 200
    await sign_out(here, session)
    assert await answers(here, session) == [401] * 4
    await asyncio.sleep(60)
    store.down = False
    await asyncio.sleep(6)
    assert await answers(there, session) == [401] * 4


@virtual
async def test_a_store_in_a_later_format_is_not_written_to():
    store = Link()
    await store.write([Change({}, {"format/version": "2"}, {})])
    app = replica(store)
    await sign_out(app, await sign_in(app))
    assert await store.scan(ROWS) == [[]]
