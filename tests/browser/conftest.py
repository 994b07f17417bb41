import pytest
from browsing import chromium, watched_page
from planting import planter
from server_process import Server


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def planting(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield planter(patch, tmp_path_factory.mktemp("plan"))


@pytest.fixture
def plant(planting):
    """The server outlives a test, so every test writes the same plan."""
    planting()
    return planting


@pytest.fixture(scope="session")
def server(planting, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server") / "models", "--device", "REF") as server:
        yield server


@pytest.fixture
def page(browser, server):
    """A test that makes the browser complain must take the complaint out of `page.complaints`."""
    with browser.new_context(base_url=server.url, permissions=["clipboard-read", "clipboard-write"]) as context:
        page, page.complaints = watched_page(context, "http://127.0.0.1:")
        yield page
    assert page.complaints == []
