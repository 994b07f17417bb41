"""What holds for every page, and the OpenAPI page."""

import re

import pytest
from building import model
from console_steps import PHONE, model_files, press
from playwright.sync_api import expect
from serving import adder, ended, upload

from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType

REWORDED = {
    "the request body is larger than the limit of 2147483648 bytes (--max-upload)": (
        "The request body is larger than the limit of 2.15 GB (--max-upload)"
    ),
    "the bin has 1,000,400 bytes, but the XML's constants end at byte 1,000,000: it may": (
        "The bin has 1.0004 MB, but the XML's constants end at 1 MB: it may"
    ),
    "its data (offset 4096, size 65536) ends past the end of the bin (10000 bytes)": (
        "Its data ends past the end of the bin (10 kB)"
    ),
    "expected one .xml file, found ['a.xml', \"b's.xml\"]": "Expected one .xml file, found a.xml and b's.xml",
    "expected one .xml file, found []": "Expected one .xml file, found none",
    "the reference computed 1 layers, then 21 layers; use `--sweep`": (
        "The reference computed 1 layer, then 21 layers; use --sweep"
    ),
    "x has shape [1, 2], and layer '1 layers `of` 4096 bytes' has none": (
        "x has shape [1, 2], and layer '1 layers `of` 4096 bytes' has none"
    ),
}


def test_the_servers_words_are_put_for_people(page):
    page.goto("/#/jobs")
    reword = """async messages => {
        const [{ prose }, { h }] = await Promise.all([import("./console/wording.js"), import("./console/dom.js")]);
        return messages.map(message => h("p", prose(message)).textContent);
    }"""
    assert page.evaluate(reword, list(REWORDED)) == list(REWORDED.values())


def test_every_page_fits_a_phone_and_the_theme_is_kept(page, server):
    x = parameter("long_name_" * 20, DType.f32, (2,))
    upload(server.client, long := "long-name" * 20, model([x], x))
    page.set_viewport_size(PHONE)
    page.goto("/")
    press(page, "Dark theme")
    for view in (
        "models",
        f"models/{long}",
        f"diff/{long}",
        "models/parrot",
        "diff/parrot",
        "probe",
        "jobs",
        "devices",
    ):
        page.goto(f"/#/{view}")
        page.locator("h1").wait_for()
        expect(page.locator("[aria-busy]")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], view
    assert not re.search(
        r"\d{7}|\btrue\b", " ".join(page.locator("dt:text('memory') + dd, dt:text('f64') + dd").all_inner_texts())
    )
    for label, words in [("memory", r"[\d.]+ [MG]B"), ("f64", "yes|no"), ("capabilities", r"(\w+, )+\w+,? and \w+")]:
        expect(page.locator(f"dt:text('{label}') + dd").first).to_have_text(re.compile(f"^({words})$"))
    page.reload()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.goto("/docs")
    expect(page.locator("html")).to_have_class("dark-mode")


@pytest.fixture
def execute(page):
    """Send an operation of the OpenAPI page as it is prefilled, and return the reply and the operation's part."""
    page.goto("/docs")

    def run(path, *files):
        block = page.locator(".opblock-post").filter(has=page.locator(f"[data-path='{path}']"))
        block.locator(".opblock-summary-path").click()
        press(block, "Try it out")
        for position, file in enumerate(files):
            block.locator("input[type=file]").nth(position).set_input_files(file)
        with page.expect_response(lambda reply: reply.request.method == "POST") as arriving:
            press(block, "Execute")
        assert arriving.value.ok, arriving.value.text()
        return arriving.value.json(), block

    return run


def test_the_openapi_page_keeps_every_digit_and_its_forms_work(execute, server):
    _, shown = execute("/v2/models/{name}/infer")
    expect(shown).to_contain_text(str(255 << 56))
    assert set(re.findall(r"\d{16,}", shown.inner_text())) == {str(255 << 56)}
    assert execute("/v2/models/{name}/versions", *model_files("m", adder()))[0]["name"] == "mine"
    assert ended(server.client, execute("/v2/models/{name}/diffs")[0])["verdict"] == "match"
    assert execute("/v2/models/{name}/preview")[0]["device"] == "CPU"
    assert execute("/v1/chat/completions")[0]["choices"][0]["message"]["content"] == "Hello!"
