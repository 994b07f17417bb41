"""The console in a real browser, against a real server with a device of planted faults."""

import io
import json
import re
import subprocess
import zipfile

import numpy as np
from building import layer, model
from planting import network, repro_command, stored
from playwright.sync_api import expect
from server_process import TWINFER, Server
from serving import adder, echo, files_of, upload
from stateful import recurrent

import twinfer
from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Graph, Port
from twinfer.service.console.snapshot import write_diff

MARKUP = "</script><img src=x id=planted><a href='#x'>bold</a>"


def marked_up():
    x = parameter("x", DType.f32, (3, 6, 16))
    y = layer("Tanh", layer("Sin", layer("Abs", x), name=MARKUP))
    return Graph((Port("x", x),), (Port(MARKUP + "y", y),))


def file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def run_diff(page, device="PLANTED"):
    page.get_by_role("button", name="Run diff").wait_for()
    for box in page.get_by_role("checkbox").all():
        box.set_checked(box.get_attribute("value") == device)
    press(page, "Run diff")


def drawn(page, label):
    """The traces that Plotly holds, once it has drawn them."""
    plot = page.get_by_role("img", name=label)
    plot.locator(".main-svg").first.wait_for()
    return plot.evaluate("plot => plot.data")


def download(page, folder):
    with page.expect_download() as arriving:
        press(page, "Download reproducer")
    zipfile.ZipFile(arriving.value.path()).extractall(folder)
    return folder


def assert_shows_the_last_column(page):
    expect(page.locator(".verdict")).to_contain_text("PLANTED differs from REF.")
    assert (np.array(drawn(page, "The absolute error")[0]["z"]) > 0).tolist() == [[False] * 15 + [True]] * 6
    assert sum(filter(None, drawn(page, "each size of error")[1]["y"])) == 18
    expect(page.locator(".values mark")).to_have_count(16)
    press(page, "Next")
    expect(page.locator(".values mark")).to_have_count(2)
    expect(page.locator(".matrix thead")).to_contain_text(MARKUP)


def assert_blames_the_marked_up_layer(page, folder):
    expect(page.locator(".verdict h2")).to_have_text(f"PLANTED computes {MARKUP} wrongly")
    expect(page.locator(".layer.faulty title")).to_contain_text(MARKUP)
    _, right, wrong, blamed = drawn(page, "The error at a sample")
    assert (right["x"], blamed["x"], wrong["x"]) == ([0], [1], [2])
    page.locator(".scatterlayer .point").last.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text(MARKUP)
    expect(page.locator("#planted, main img, a[href='#x'], .plot a")).to_have_count(0)
    download(page, folder)
    press(page, "Copy report")
    page.get_by_role("button", name="Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == (folder / "report.md").read_text()


def test_upload_diff_triage_download(page, plant, tmp_path):
    plant(("Sin", "channel"))
    assert "unsafe" not in page.goto("/").headers["content-security-policy"]
    page.get_by_label("Drop a model").set_input_files([file(f"net.{k}", v) for k, v in files_of(marked_up()).items()])
    page.get_by_label("Name").fill("<b>net #1?")
    press(page, "Upload")
    expect(page.locator("h1")).to_have_text("<b>net #1?")
    page.get_by_role("link", name="Diff this model").click()
    run_diff(page)
    assert_shows_the_last_column(page)

    press(page, "Triage PLANTED")
    expect(page.locator("h1")).to_contain_text("Triage of")
    page.reload()  # the address alone leads to the job
    assert_blames_the_marked_up_layer(page, tmp_path / "repro")
    ran = subprocess.run(repro_command(tmp_path / "repro"), capture_output=True, text=True, check=False)
    assert (ran.returncode, "MISMATCH" in ran.stdout) == (1, True)


def test_slices_by_keyboard_and_by_dragging(page, server, plant):
    plant(("Sin", "element"))
    upload(server.client, "sliced", marked_up())
    page.goto("/#/diff/sliced")
    run_diff(page)
    expect(page.get_by_label("Slice", exact=True)).to_have_value("2,:,:")
    page.get_by_label("Index on axis 0").press("ArrowLeft")
    assert not np.any(drawn(page, "slice 1,:,:")[0]["z"])
    page.get_by_label("Axis 0", exact=True).select_option("worst")
    assert np.argwhere(drawn(page, "slice *,:,:")[0]["z"]).tolist() == [[5, 15]]

    (area := page.get_by_role("img", name="The absolute error").locator(".nsewdrag")).scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + 0.53 * box["width"], box["y"] + 0.58 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.98 * box["width"], box["y"] + 0.98 * box["height"], steps=4)
    page.mouse.up()
    assert np.argwhere(drawn(page, "slice *,3:6,8:16")[0]["z"]).tolist() == [[2, 7]]


def test_brought_files_keep_every_digit(page, server):
    upload(server.client, "wide", adder(dtype=DType.u64))
    page.goto("/#/diff/wide")
    page.get_by_label("Drop inputs").set_input_files(file("given.npy", npy(np.array([2**64 - 2, 1], np.uint64))))
    page.get_by_label("Drop expected").set_input_files(file("y.json", json.dumps({"y0": [2**64 - 2, 2]}).encode()))
    run_diff(page, "REF")
    expect(page.locator(".values td")).to_have_text(["[0]", str(2**64 - 2), str(2**64 - 1)])


def test_complex_values_are_pairs(page, server):
    upload(server.client, "complex", echo(DType.f32, (1, 2)))
    page.goto("/#/diff/complex")
    page.get_by_label("Drop inputs").set_input_files(file("x.npy", npy(np.array([1.5 - 2j], np.complex64))))
    run_diff(page)
    page.get_by_label("As complex pairs").check()
    expect(page.locator(".values td")).to_have_text(["[0]", "(1.5, -2.0)", "(1.5, -2.0)"])


def test_a_triage_shows_progress_and_can_be_cancelled(page, server, plant):
    plant(("tanh0", "hang"))
    upload(server.client, "hangs", network(1))
    job = server.client.post("/v2/models/hangs/triage", json={"devices": ["PLANTED"]}).json()
    page.goto(f"/#/jobs/{job['id']}")
    expect(page.get_by_role("status")).to_contain_text("running the model · 1 trial")
    press(page, "Cancel")
    expect(page.locator(".verdict h2")).to_have_text("Cancelled")


def assert_leads_to_the_shift(page, folder):
    expect(page.locator(".verdict h2")).to_have_text("2 faults on PLANTED")
    expect(page.get_by_title("BitwiseLeftShift i32: pass")).to_be_visible()
    expect(page.get_by_role("row").filter(has=page.get_by_role("button", name="Abs-1"))).to_contain_text("certain")
    page.get_by_role("button", name="BitwiseLeftShift i64: wrong").press("Enter")
    expect(page.get_by_role("region", name="report.md")).to_contain_text("BitwiseLeftShift")
    assert "BitwiseLeftShift" in (download(page, folder) / "model.xml").read_text()


def test_a_failing_cell_of_a_probe_leads_to_its_reproducer(page, plant, tmp_path):
    plant(("Abs", "zeros"), ("BitwiseLeftShift", "narrow"))
    page.goto("/#/probe")
    page.get_by_label("Device").select_option("PLANTED")
    page.get_by_label("Ops").fill("Abs, BitwiseLeftShift")
    page.get_by_label("Types").fill("i32 i64")
    press(page, "Run probe")
    assert_leads_to_the_shift(page, tmp_path / "repro")


def test_html_files_show_the_same_views_without_a_server(page, plant, tmp_path):
    def opened(*arguments):
        ran = subprocess.run(
            [TWINFER, *arguments, "--html", "out.html"], cwd=tmp_path, capture_output=True, check=False
        )
        assert ran.returncode == 1, ran.stderr
        page.goto((tmp_path / "out.html").as_uri())
        return page

    plant(("Sin", "channel"))
    stored(marked_up(), tmp_path)
    page.context.set_offline(True)
    assert_shows_the_last_column(opened("diff", "model.xml", "-d", "PLANTED"))
    assert_blames_the_marked_up_layer(opened("triage", "model.xml", "-d", "PLANTED"), tmp_path / "triaged")
    plant(("Abs", "zeros"), ("BitwiseLeftShift", "narrow"))
    probed = opened("probe", "PLANTED", "--op", "Abs,BitwiseLeftShift", "--type", "i32,i64")
    assert_leads_to_the_shift(probed, tmp_path / "probed")


def test_a_diff_of_steps_says_the_step_and_the_variable(page, plant, tmp_path):
    plant(("gate", "scale"))
    report = twinfer.diff(stored(recurrent(), tmp_path).xml, devices="PLANTED", steps=3)
    write_diff(tmp_path / "out.html", "cell", report)
    page.goto((tmp_path / "out.html").as_uri())
    expect(page.get_by_text("first differ at step 1, and the variable delayed at step 0")).to_be_visible()
    expect(page.get_by_text("y0 on PLANTED at step 1")).to_be_visible()


def test_it_asks_for_each_key_and_names_what_went_wrong(page, tmp_path):
    def give(key):
        page.get_by_role("dialog").get_by_label("Key").fill(key)
        page.keyboard.press("Enter")

    with Server(tmp_path / "models", "--api-key", "reader", "--admin-key", "admin") as guarded:
        page.goto(guarded.url)
        give("guess")
        expect(page.get_by_role("dialog")).to_contain_text("That key is wrong")
        give("reader")
        expect(page.locator("main")).to_contain_text("No models yet")
        page.get_by_label("Drop a model").set_input_files(file("cut.xml", b"<net"))
        press(page, "Upload")
        expect(page.get_by_role("dialog")).to_contain_text("admin key")
        give("admin")
        expect(page.get_by_role("alert")).to_contain_text("XML")
    assert {re.search(r"status of (\d+)", text)[1] for text in page.complaints} == {"400", "401", "403"}
    page.complaints.clear()


def test_every_page_fits_a_phone_and_the_theme_is_kept(page, server):
    x = parameter("long_name_" * 20, DType.f32, (2,))
    upload(server.client, "long-name" * 20, model([x], x))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto("/")
    press(page, "Dark theme")
    for view in ("models", "models/" + "long-name" * 20, "diff/" + "long-name" * 20, "probe", "jobs", "devices"):
        page.goto(f"/#/{view}")
        page.reload()
        page.locator("h1").wait_for()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, view
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


def test_the_openapi_page_needs_no_internet(page):
    page.goto("/docs")
    page.locator(".opblock-summary-path[data-path='/v2/health/live']").click()
    press(page, "Try it out")
    press(page, "Execute")
    expect(page.locator(".live-responses-table")).to_contain_text('"live": true')
