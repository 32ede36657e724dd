"""Regenerates docs/images/status-page.png: python -m tests.hosts.web.screenshot [path]"""

import asyncio
import io
import logging
import sys

from PIL import Image

from cronroute.hosts.web import create_app
from examples import web_demo
from tests.hosts.web.support import TOKEN, chromium, serving, sign_in


def main(path="docs/images/status-page.png"):
    logging.disable()
    asyncio.run(web_demo.make_history())
    with serving(create_app(web_demo.handler, token=TOKEN)) as url, chromium() as browser:
        page = browser.new_page(viewport={"width": 1240, "height": 800}, device_scale_factor=1.5)
        sign_in(page, url)
        image = Image.open(io.BytesIO(page.screenshot(full_page=True)))
    image.convert("RGB").quantize(kmeans=1).save(path, optimize=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
