"""The console's tests share one browser, and one real server that has two devices with planted faults."""

import os

import planting
import pytest
import stateful
from browsing import chromium, watched_page
from server_process import Server, until


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def faults(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("plans")
        paths = [planting.FOLDER, stateful.FOLDER, *filter(None, [os.environ.get("PYTHONPATH")])]
        setters = planting.planter(patch, folder), stateful.quirk_setter(patch, folder)
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
        yield setters


@pytest.fixture
def plant(faults):
    """The server outlives a test, so every test starts from a plan with no faults."""
    faults[0]()
    return faults[0]


@pytest.fixture
def quirk(faults):
    faults[1]()
    return faults[1]


@pytest.fixture(scope="session")
def server(faults, tmp_path_factory):
    models = tmp_path_factory.mktemp("server") / "models"
    with Server(models, "--device", "REF", "--examples") as server:
        server.models = models
        until(lambda: server.client.get("/v2/health/ready").is_success)
        yield server


@pytest.fixture
def page(browser, server):
    """It agrees to whatever it is asked. A test that makes the browser complain must `forgive` that."""
    with browser.new_context(base_url=server.url, permissions=["clipboard-read", "clipboard-write"]) as context:
        page, page.complaints = watched_page(context, "http://127.0.0.1:")
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
    assert page.complaints == []
