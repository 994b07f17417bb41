"""What the browser tests do in the console again and again."""

import io
import json
import re
import subprocess
import zipfile

import numpy as np
from building import layer
from server_process import TWINFER
from serving import files_of, finished

from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Port

MARKUP = "</script><img src=x id=planted><a href='#x'>bold</a>"
PHONE = {"width": 360, "height": 700}


def marked_up():
    x = parameter("x", DType.f32, (3, 6, 16))
    y = layer("Tanh", layer("Sin", layer("Abs", x), name=MARKUP))
    return Graph((Port("x", x),), (Port(MARKUP + "y", y),))


def file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def model_files(stem, graph):
    """The .xml, and then the .bin if there is one."""
    return [file(f"{stem}.{part}", content) for part, content in sorted(files_of(graph).items(), reverse=True)]


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def choose_devices(page, *devices):
    page.get_by_role("button", name="Run diff").wait_for()
    for box in page.locator(".choices input").all():
        box.set_checked(box.get_attribute("value") in devices)


def run_diff(page, device="PLANTED"):
    choose_devices(page, device)
    press(page, "Run diff")


def start_diff(server, name, files=(), **request):
    parts = [("request", (None, json.dumps({"devices": ["REF"], **request}))), *files]
    return server.client.post(f"/v2/models/{name}/diffs", files=parts)


def open_diff(page, server, name, files=(), **request):
    """Run a diff by the API and show it. Return the job's URL in the API."""
    url = finished(server.client, start_diff(server, name, files, **request))
    page.goto(url.replace("/v2", "/#"))
    return url


def open_html(page, folder, *arguments, status=1):
    """Run a command with --html, and show that file with no network."""
    ran = subprocess.run([TWINFER, *arguments, "--html", "out.html"], cwd=folder, capture_output=True, check=False)
    assert ran.returncode == status, ran.stderr
    return open_file(page, folder / "out.html")


def open_file(page, path):
    page.context.set_offline(True)
    page.goto(path.as_uri())
    return page


def drawn(page, label):
    """The traces that Plotly holds, once it has drawn them."""
    plot = page.get_by_role("img", name=label)
    plot.locator(".main-svg").first.wait_for()
    return plot.evaluate("plot => plot.data")


def cells_of(page, kind, label="The absolute error"):
    """The places on the error map that are drawn as this kind."""
    layers = [trace["z"] for trace in drawn(page, label) if trace["name"] == kind]
    return [[y, x] for z in layers for y, row in enumerate(z) for x, level in enumerate(row) if level is not None]


def download(page, folder, button="Download reproducer"):
    with page.expect_download() as arriving:
        press(page, button)
    zipfile.ZipFile(arriving.value.path()).extractall(folder)
    return folder


def forgive(page, *statuses):
    """The browser logs each refusal as an error. Check that there were just these, and clear them."""
    assert {re.search(r"status of (\d+)|$", text)[1] for text in page.complaints} == set(map(str, statuses))
    page.complaints.clear()


def assert_no_markup(page):
    assert page.locator("#planted, main img, a[href='#x'], .plot a").count() == 0
