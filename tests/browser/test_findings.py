"""The views of reduced precision, options, sweeps, repeats, sequences, prompts and mends."""

import re

from building import layer, model
from console_steps import (
    MARKUP,
    assert_no_markup,
    choose_devices,
    download,
    drawn,
    follow,
    forgive,
    open_diff,
    open_file,
    open_html,
    press,
    run_diff,
)
from planting import large_angles, network, stored
from playwright.sync_api import expect
from serving import ANY, upload
from stateful import recurrent
from text_models import export, reciter

import twinfer
from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.service.console.snapshot import write_diff


def as_file(page, folder, graph, **request):
    write_diff(folder / "out.html", folder, twinfer.diff(stored(graph, folder).xml, **request))
    return open_file(page, folder / "out.html")


def assert_shows_the_healthy_level(page):
    expect(page.locator(".cell")).to_contain_text("healthy")
    expect(page.locator(".gauge")).to_contain_text("Honest rounding")
    own, healthy = (bar.bounding_box()["width"] for bar in page.locator(".bar").all())
    assert own > 10 * healthy


def test_the_error_stands_beside_the_healthy_level(page, server, plant, tmp_path):
    plant(("tanh0", "channel"))
    upload(server.client, "narrow", network(1))
    open_diff(page, server, "narrow", devices=["PLANTED@bf16"])
    assert_shows_the_healthy_level(page)
    assert_shows_the_healthy_level(as_file(page, tmp_path, network(1), devices="PLANTED@bf16"))


def test_plugin_options_reach_the_device_and_are_shown(page, server):
    upload(server.client, "tuned", network(1))
    page.goto("/#/diff/tuned")
    choose_devices(page, "OV:CPU")
    page.get_by_label("Options of OV:CPU").fill("NUM_STREAMS")
    press(page, "Run diff")
    expect(page.get_by_role("alert")).to_have_text("Write the option NUM_STREAMS as KEY=VALUE.")
    page.get_by_label("Options of OV:CPU").fill("NUM_STREAMS = 1")
    press(page, "Run diff")
    expect(page.get_by_role("rowheader", name="OV:CPU")).to_contain_text("NUM_STREAMS=1")
    follow(page, "Diff")
    expect(page.get_by_label("Options of OV:CPU")).to_have_value("NUM_STREAMS=1")


def test_a_sweep_and_repeats_show_what_they_tried(page, server, quirk, tmp_path):
    def assert_shows_both():
        expect(page.get_by_role("rowheader", name="FICKLE")).to_contain_text(" of 20 runs")
        rows = page.locator(".card", has_text="The sweep tried").locator("tbody tr")
        expect(rows.first).to_contain_text("match")
        expect(rows.last).to_contain_text("mismatch shown here")

    quirk("sine", longer_than=(0, 2), chance=0.5)
    x = parameter("x", DType.f32, (ANY, 4))
    upload(server.client, "swept", graph := model([x], layer("Sin", x, name="sine")))
    page.goto("/#/diff/swept")
    page.get_by_label("Repeats").fill("20")
    page.get_by_label("Sweep odd shapes").check()
    run_diff(page, "FICKLE")
    assert_shows_both()
    as_file(page, tmp_path, graph, devices="FICKLE", sweep=True, repeat=20)
    assert_shows_both()


def test_agreement_along_a_sequence(page, server, plant, tmp_path):
    def assert_parts_at_the_second_step():
        expect(page.get_by_text("first differ at step 1, and the variable 'delayed' at step 0")).to_be_visible()
        expect(page.get_by_text("y0 on PLANTED at step 1")).to_be_visible()
        expect(page.get_by_label("Agreement of PLANTED").locator("li")).to_have_text(["0", "✕ 1", "✕ 2"])
        assert [level is None for level in drawn(page, "error at each step")[0]["y"]] == [True, False, False]

    plant(("gate", "scale"))
    upload(server.client, "cell", recurrent())
    page.goto("/#/diff/cell")
    page.get_by_label("Steps").fill("3")
    run_diff(page)
    assert_parts_at_the_second_step()
    as_file(page, tmp_path, recurrent(), devices="PLANTED", steps=3)
    assert_parts_at_the_second_step()


def test_a_model_is_mended_from_its_diff(page, server, tmp_path):
    def assert_keeps_the_angles():
        expect(page.locator(".verdict h2")).to_have_text("Mended for REF@bf16")
        expect(page.locator(".chips")).to_contain_text("angles")
        expect(page.locator(".facts")).to_contain_text("error after")

    upload(server.client, "angles", large_angles())
    open_diff(page, server, "angles", devices=["REF@bf16"])
    press(page, "Mend for REF@bf16")
    assert_keeps_the_angles()
    assert 'name="precise"' in (download(page, tmp_path, "Download mended model") / "mended.xml").read_text()
    stored(large_angles(), tmp_path)
    open_html(page, tmp_path, "mend", "model.xml", "-d", "REF@bf16", "-o", "out.xml", status=0)
    assert_keeps_the_angles()


def test_an_answer_is_streamed_as_text(page, server):
    page.goto("/#/models/parrot")
    page.get_by_label("Prompt").fill(MARKUP)
    page.get_by_label("Device").select_option("REF")
    with page.expect_response("**/chat/completions") as arriving:
        press(page, "Generate")
    assert arriving.value.headers["content-type"] == "text/event-stream"
    expect(page.get_by_text(f"{len(MARKUP) + 1} tokens on REF. The model ended its answer.")).to_be_visible()
    expect(page.get_by_label("Answer")).to_have_text(MARKUP)
    assert_no_markup(page)
    page.route("**/chat/completions", lambda route: None, times=1)  # it is never answered
    press(page, "Generate")
    press(page, "Stop")
    expect(page.get_by_text("Stopped.")).to_be_visible()
    page.unroute_all(behavior="ignoreErrors")

    (export(server.models / "plain/1", reciter("0123456789")) / "chat_template.jinja").unlink()
    page.goto("/#/models/plain")
    expect(page.locator("h1")).to_have_text("plain")
    page.get_by_label("Prompt").fill("ab")
    page.get_by_label("Device").select_option("REF")
    page.get_by_label("Max tokens").fill("9999")
    press(page, "Generate")
    expect(page.get_by_role("alert").filter(visible=True)).to_contain_text("context")
    page.get_by_label("Max tokens").fill("3")
    press(page, "Generate")
    expect(page.get_by_text("cut off at the limit")).to_be_visible()
    expect(page.get_by_label("Answer")).to_have_text("234")
    forgive(page, 400)


def add_a_near_tie(route):
    diff = route.fetch().json()
    answer = diff["results"][0]["answer"]
    answer["tokens"][1] |= {"outcome": "near_tie", "actual": "?"}
    answer["pieces"][1] = "?"
    route.fulfill(json=diff)


def test_a_prompt_leads_to_the_first_wrong_token_and_its_layer(page, server, quirk, tmp_path):
    def assert_marks_the_token():
        expect(page.get_by_role("group", name="Answer of REF").locator(".text")).to_have_text(MARKUP[:8])
        own = page.get_by_role("group", name="Answer of FICKLE")
        expect(own).to_contain_text("wrong at token 3")
        assert own.locator("mark").evaluate("mark => mark.previousSibling.textContent") == MARKUP[:3]
        expect(page.get_by_label("Agreement of FICKLE").locator("li.good")).to_have_text(list(MARKUP[:3]))
        assert_no_markup(page)

    quirk("logits", factor=-1, from_step=3)
    page.goto("/#/models/parrot")
    page.get_by_label("Prompt").fill(MARKUP)
    press(page, "Compare devices on this prompt")
    choose_devices(page, "FICKLE")
    page.get_by_label("Max tokens").fill("8")
    expect(page.get_by_label("Sweep odd shapes")).to_be_hidden()
    press(page, "Run diff")
    assert_marks_the_token()

    page.route(re.compile(r"/diff\?$"), add_a_near_tie, times=1)
    page.reload()
    texts = page.get_by_role("group", name="Answer of FICKLE").locator(".text")
    expect(texts.first.get_by_title("a near tie")).to_have_text("?")
    assert texts.last.locator("mark.bad").evaluate("mark => mark.previousSibling.textContent") == MARKUP[:3]

    press(page, "Triage FICKLE")
    expect(page.locator(".verdict")).to_contain_text("At token 3 it chooses")
    expect(page.locator(".verdict h2")).to_contain_text("logits")

    open_html(
        page, tmp_path, "diff", server.models / "parrot/1", "-d", "FICKLE", "--prompt", MARKUP, "--max-tokens", "8"
    )
    assert_marks_the_token()
    expect(page).to_have_title("Diff of parrot · twinfer")
