import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs Chromium")
    api.expect.set_options(timeout=60_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens an address in a new profile. What it asks of any other server is blocked and noted."""
    contexts = []

    def open_page(address, width=1280):
        context = browser.new_context(viewport={"width": width, "height": 900})
        context.set_default_timeout(60_000)
        contexts.append(context)
        page, own = context.new_page(), "/".join(address.split("/")[:3]) + "/"
        page.blocked = []

        def block(route):
            page.blocked.append(route.request.url)
            route.abort()

        context.route(lambda url: not url.startswith(own), block)
        page.goto(address)
        return page

    yield open_page
    for context in contexts:
        context.close()
