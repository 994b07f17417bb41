"""Uploading, listing, running and deleting models, with and without keys."""

import re

from console_steps import PHONE, assert_no_markup, file, follow, forgive, model_files, press
from playwright.sync_api import expect
from server_process import Server
from serving import adder, data_of, infer, ok, tensor, upload

from twinfer.runtime.dtypes import DType


def choose(page, *files):
    page.get_by_label("Drop a model").set_input_files(files)


def added_by(server, name):
    return data_of(infer(server.client, name, tensor([0])))[0]


def alert(page):
    return page.get_by_role("alert").filter(visible=True)


def test_two_models_chosen_together_keep_their_own_weights_and_names(page, server):
    (one_xml, one_bin), (two_xml, two_bin) = model_files("one", adder(1)), model_files("two", adder(2))
    page.goto("/")
    choose(page, one_bin, two_xml, two_bin, one_xml, file("notes.txt", b""))
    expect(page.get_by_text("notes.txt was left out")).to_be_visible()
    press(page, "Upload")
    expect(page.locator("#toasts a")).to_have_text([f"{name} is uploaded as version 1" for name in ("two", "one")])
    assert (added_by(server, "one"), added_by(server, "two")) == (1, 2)
    expect(page.get_by_role("link", name="Diff two")).to_be_visible()


def test_a_refused_models_weights_never_go_to_the_next(page, server):
    (_, stale), (xml, weights) = model_files("net", adder(5)), model_files("net", adder(6))
    page.goto("/")
    choose(page, file("net.xml", b"<net"), stale)
    page.get_by_role("textbox", name="Name").fill("refused")
    press(page, "Upload")
    expect(alert(page)).to_contain_text("net.xml: ")

    choose(page, xml | {"name": "other.xml"})
    other = page.get_by_role("group", name="other.xml")
    expect(other).to_contain_text("No other.bin is chosen")
    expect(other.get_by_label("Name")).to_have_value("other")
    press(page, "Remove other.xml")

    choose(page, xml)
    expect(page.get_by_text("net.bin was removed, as it came with the earlier net.xml")).to_be_visible()
    expect(page.get_by_role("textbox", name="Name")).to_have_value("net")
    choose(page, weights | {"name": "weights.bin"})
    press(page, "Upload")
    expect(alert(page)).to_contain_text("weights.bin has no model of the same name")
    press(page, "Use as the weights of net.xml")
    press(page, "Upload")
    expect(page.locator("h1")).to_have_text("net")
    assert added_by(server, "net") == 6
    forgive(page, 400)


def test_an_upload_that_ends_elsewhere_is_announced_and_moves_nobody(page):
    held = []
    page.route("**/versions", lambda route: held.append(route))
    page.goto("/")
    for files, words in [
        ([file("cut.xml", b"<net")], "Upload failed"),
        (model_files("cut", adder()), "cut is uploaded"),
    ]:
        follow(page, "Models")
        choose(page, *files)
        press(page, "Upload")
        follow(page, "Jobs")
        while not held or page.locator("h1").inner_text() != "Jobs":
            page.wait_for_timeout(20)
        held.pop().continue_()
        expect(page.locator(".toast")).to_contain_text(words)
        press(page, "Dismiss")
        expect(page.locator("h1")).to_have_text("Jobs")
    forgive(page, 400)


def test_a_server_that_is_starting_is_not_called_empty(page):
    for view in ("models", "diff"):
        page.route("**/v2/health/live*", lambda route: route.fulfill(json={"ready": False}))
        page.route(re.compile(r"/v2/models\?$"), lambda route: route.fulfill(json={"models": []}))
        page.goto(f"/#/{view}")
        expect(page.locator(".empty strong")).to_have_text("The server is starting")
        page.unroute_all()
        expect(page.locator("main")).to_contain_text("convnet")


def test_one_version_and_an_unserved_model_are_deleted(page, server):
    for amount in (1, 2):
        upload(server.client, "pruned", adder(amount))
    (broken := server.models / "broken/1").mkdir(parents=True)
    (broken / "model.xml").write_text("<net")
    page.goto("/#/models/pruned/2")
    press(page, "Delete version")
    press(page, "Delete version 1 of broken")
    expect(page.get_by_text("Not served")).to_have_count(0)
    assert (added_by(server, "pruned"), broken.parent.exists()) == (1, False)

    page.goto("/#/models/pruned/2")
    expect(alert(page)).to_have_text("Model 'pruned' has no version '2'; it has 1")
    page.goto("/#/models/pruned")
    press(page, "Delete model")
    expect(page.locator("h1")).to_have_text("Models")
    assert server.client.get("/v2/models/pruned").status_code == 404
    forgive(page, 404)


def test_a_model_is_run_once_from_its_page(page, server):
    upload(server.client, "once", adder(dtype=DType.u64))
    page.set_viewport_size(PHONE)
    page.goto("/#/models/once")
    page.get_by_label("Device").select_option("REF")
    page.get_by_label("Shape of x").fill("70")
    press(page, "Run")
    expect(page.locator("main")).to_contain_text("Generated input: x [70]")
    expect(page.get_by_role("group", name="y0")).to_contain_text("the first 64 of 70 values")
    page.get_by_label("Shape of x").fill("automatic")
    page.get_by_label("Or type values").fill('{"x": [18446744073709551613]}')
    press(page, "Run")
    expect(page.get_by_role("group", name="y0").locator("code")).to_have_text("18446744073709551614")
    assert_no_markup(page)


def test_keys_are_checked_before_they_are_kept_or_a_file_is_sent(page, tmp_path):
    def give(key):
        page.get_by_role("dialog").get_by_label("Key").fill(key)
        page.keyboard.press("Enter")

    posts = []
    page.on("request", lambda request: request.url.endswith("/versions") and posts.append(request))
    flags = "--api-key", "reader", "--admin-key", "admin", "--max-upload", "20000"
    with Server(tmp_path / "models", *flags) as guarded:
        page.goto(guarded.url)
        give("guess")
        expect(page.get_by_role("dialog")).to_contain_text("That key is wrong")
        give("reader")
        expect(page.locator("main")).to_contain_text("No models yet")
        choose(page, file("big.xml", b" " * 30_000))
        press(page, "Upload")
        expect(alert(page)).to_contain_text("The files take 30 kB, and this server's limit is 20 kB")
        press(page, "Remove big.xml")

        choose(page, *model_files("add", adder()))
        press(page, "Upload")
        give("admim")
        expect(page.get_by_role("dialog")).to_contain_text("That key is wrong")
        press(page, "Cancel")
        expect(alert(page)).to_have_text("add.xml: This needs the admin key.")
        follow(page, "Jobs")
        expect(page.locator("main")).to_contain_text("No jobs yet")  # the first key still works
        assert posts == []

        follow(page, "Models")
        press(page, "Upload")
        give("admin")
        expect(page.locator("h1")).to_have_text("add")
        assert ok(guarded.client.get("/v2/models/add", headers={"X-API-Key": "reader"}))["version"] == "1"
        page.goto("about:blank")
    forgive(page, 401)
