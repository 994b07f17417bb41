"""From a diff to its triage, a probe, and the life of a job."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
from console_steps import (
    MARKUP,
    assert_no_markup,
    cells_of,
    choose_devices,
    download,
    drawn,
    file,
    follow,
    forgive,
    marked_up,
    model_files,
    npy,
    open_diff,
    open_html,
    press,
    run_diff,
    start_diff,
)
from planting import network, repro_command, stored
from playwright.sync_api import expect
from serving import adder, ended, finished, ok, tensor, upload


def assert_shows_the_last_column(page):
    expect(page.locator(".verdict")).to_contain_text("PLANTED differs from REF.")
    assert cells_of(page, "mismatched") == [[row, 15] for row in range(6)]
    assert sum(filter(None, drawn(page, "each size of error")[1]["y"])) == 18
    expect(page.locator(".values mark")).to_have_count(6)
    page.get_by_label("Only the map's slice").uncheck()
    expect(page.locator(".values mark")).to_have_count(16)
    press(page, "Next")
    expect(page.locator(".values mark")).to_have_count(2)
    page.get_by_label("Index", exact=True).fill("0, 1, 15")
    press(page, "Go to index")
    expect(page.locator(".values [aria-current]")).to_have_text("[0, 1, 15]")
    expect(page.locator(".matrix thead")).to_contain_text(MARKUP)


def assert_blames_the_marked_up_layer(page, folder):
    expect(page.locator(".verdict h2")).to_have_text(f"PLANTED computes {MARKUP} wrongly")
    expect(page.locator(".layer.faulty title")).to_contain_text(MARKUP)
    _, right, wrong, blamed = drawn(page, "The error at a sample")
    assert (right["x"], blamed["x"], wrong["x"]) == ([0], [1], [2])
    page.locator(".scatterlayer .point").last.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text(MARKUP)
    assert_no_markup(page)
    download(page, folder)
    press(page, "Copy report")
    page.get_by_role("button", name="Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == (folder / "report.md").read_text()
    assert "`" not in page.locator("main").inner_text()


def assert_leads_to_the_shift(page, folder):
    expect(page.locator(".verdict h2")).to_have_text("2 faults on PLANTED")
    expect(page.get_by_title("BitwiseLeftShift i32: pass")).to_be_visible()
    expect(page.get_by_role("row").filter(has=page.get_by_role("button", name="Abs-1"))).to_contain_text("certain")
    page.get_by_role("button", name="BitwiseLeftShift i64: wrong").press("Enter")
    expect(page.locator(".report")).to_contain_text("BitwiseLeftShift")
    assert "BitwiseLeftShift" in (download(page, folder) / "model.xml").read_text()


def test_upload_diff_triage_download(page, plant, tmp_path):
    plant(("Sin", "channel"))
    assert "unsafe" not in page.goto("/").headers["content-security-policy"]
    page.get_by_label("Drop a model").set_input_files(model_files("net", marked_up()))
    page.get_by_role("textbox", name="Name").fill("<b>net #1?")
    press(page, "Upload")
    expect(page.locator("h1")).to_have_text("<b>net #1?")
    follow(page, "Diff this model")
    run_diff(page)
    assert_shows_the_last_column(page)

    press(page, "Triage PLANTED")
    expect(page.locator("h1")).to_contain_text("Triage of")
    page.reload()  # the address alone leads to the job
    assert_blames_the_marked_up_layer(page, tmp_path / "repro")
    ran = subprocess.run(repro_command(tmp_path / "repro"), capture_output=True, text=True, check=False)
    assert (ran.returncode, "MISMATCH" in ran.stdout) == (1, True)


def test_html_files_show_the_same_views_without_a_server(page, plant, tmp_path):
    plant(("Sin", "channel"))
    (folder := tmp_path / "detector/FP16").mkdir(parents=True)
    stored(marked_up(), folder)
    assert_shows_the_last_column(open_html(page, folder, "diff", "model.xml", "-d", "PLANTED"))
    expect(page).to_have_title("Diff of detector · twinfer")
    assert_blames_the_marked_up_layer(open_html(page, folder, "triage", ".", "-d", "PLANTED"), tmp_path / "triaged")
    expect(page).to_have_title("Triage of detector · twinfer")
    plant(("Abs", "zeros"), ("BitwiseLeftShift", "narrow"))
    probed = open_html(page, folder, "probe", "PLANTED", "--op", "Abs,BitwiseLeftShift", "--type", "i32,i64")
    assert_leads_to_the_shift(probed, tmp_path / "probed")


def test_a_failing_cell_of_a_probe_leads_to_its_reproducer(page, plant, tmp_path):
    plant(("Abs", "zeros"), ("BitwiseLeftShift", "narrow"))
    page.goto("/#/probe")
    page.get_by_label("Device").select_option("PLANTED")
    page.get_by_label("Ops").fill("Abs, BitwiseLeftShift")
    page.get_by_label("Types").fill("i32 i64")
    press(page, "Run probe")
    assert_leads_to_the_shift(page, tmp_path / "repro")

    follow(page, "Edit and run again")
    expect(page.get_by_label("Device")).to_have_value("PLANTED")
    expect(page.get_by_label("Types")).to_have_value("i32, i64")
    page.get_by_label("Ops").fill("LogicalNot")
    page.get_by_label("Types").fill(page.get_by_label("Types").get_attribute("placeholder"))
    press(page, "Run probe")
    expect(page.locator(".verdict h2")).to_have_text("No fault on PLANTED")


def test_a_triage_says_when_the_expected_outputs_are_the_odd_side(page, server, plant):
    upload(server.client, "odd", adder(1))
    open_diff(page, server, "odd", devices=["PLANTED"], inputs=[tensor([1])], expected=[tensor([5], name="y0")])
    expect(page.get_by_text("The expected data is the wrong side")).to_be_visible()
    press(page, "Triage PLANTED")
    expect(page.locator(".verdict.warn h2")).to_contain_text("Your expected outputs differ from both PLANTED and")
    assert "`" not in page.locator("main").inner_text()
    follow(page, "Jobs")
    expect(page.locator("tbody tr").first).to_contain_text("expected outputs differ")


def test_a_wrong_baseline_is_offered_for_triage(page, server, plant, quirk):
    plant(("tanh0", "scale"))
    upload(server.client, "based", network(1))
    open_diff(page, server, "based", devices=["FICKLE"], baseline="PLANTED")
    expect(page.locator(".verdict button")).to_have_text(["Triage FICKLE", "Triage PLANTED"])
    press(page, "Triage FICKLE")
    expect(page.locator(".verdict h2")).to_have_text("PLANTED is wrong, and FICKLE is right")
    press(page, "Triage PLANTED")
    expect(page.locator(".verdict h2")).to_have_text("PLANTED computes tanh0 wrongly")


def test_a_running_job_can_be_cancelled_and_a_deleted_one_is_let_go(page, server, plant):
    plant(("tanh0", "hang"))
    upload(server.client, "hangs", network(1))
    first, second = (server.client.post("/v2/models/hangs/triage", json={"devices": ["PLANTED"]}).json() for _ in "12")
    page.goto(f"/#/jobs/{second['id']}")
    expect(page.get_by_role("status")).to_contain_text("Waiting for an earlier triage")
    server.client.delete(f"/v2/jobs/{second['id']}")
    expect(page.locator(".verdict")).to_contain_text("This job has been deleted")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("This job has been deleted")
    forgive(page, 404)

    follow(page, "See the jobs")
    page.locator(f"a[href$='{first['id']}']").click()
    expect(page.get_by_role("status")).to_contain_text("running the model · 1 trial")
    press(page, "Cancel")
    expect(page.locator(".verdict h2")).to_have_text("Cancelled")
    press(page, "Delete")
    expect(page.locator("h1")).to_have_text("Jobs")
    assert server.client.get(f"/v2/jobs/{first['id']}").status_code == 404


def test_the_list_of_jobs_keeps_up_and_deletes(page, server):
    upload(server.client, "listed", adder())
    page.goto("/#/jobs")
    page.locator("h1").wait_for()
    url = finished(server.client, start_diff(server, "listed"))
    expect(row := page.get_by_role("row").filter(has_text="listed")).to_contain_text("match")
    press(row, "Delete")
    expect(row).to_have_count(0)
    assert server.client.get(url).status_code == 404


def test_an_old_job_does_not_link_to_a_new_model_of_its_name(page, server):
    upload(server.client, "renewed", adder(1))
    open_diff(page, server, "renewed", inputs=[tensor([1])], expected=[tensor([5], name="y0")])
    expect(page.get_by_role("link", name="Version 1")).to_be_visible()
    server.client.delete("/v2/models/renewed")
    upload(server.client, "renewed", adder(2))
    page.reload()
    expect(page.get_by_text("has since been deleted or replaced")).to_be_visible()
    expect(page.locator(".verdict h2")).to_have_text("Mismatch")
    expect(page.locator("main a[href*='models'], .verdict button")).to_have_count(0)


def test_jobs_that_an_earlier_release_stored_are_shown(page, server, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/store-1.zip", tmp_path)
    shutil.copytree(tmp_path / "models/.jobs", server.models / ".jobs", dirs_exist_ok=True)
    for job in (tmp_path / "models/.jobs").iterdir():
        page.goto(f"/#/jobs/{job.name}")
        expect(page.locator(".verdict.bad")).to_contain_text("PLANTED")
        expect(page.locator("[aria-busy]")).to_have_count(0)
        expect(page.locator(".notice.bad, main a[href*='models']")).to_have_count(0)


def test_a_failed_job_is_edited_and_run_again(page, server, plant):
    upload(server.client, "again", adder(1, shape=(2,)))
    page.goto("/#/diff/again")
    choose_devices(page, "PLANTED")
    page.get_by_label("Drop inputs").set_input_files(file("given.npy", npy(np.array([3, 4]))))
    page.get_by_label("Repeats").fill("3")
    page.get_by_label("Others, with a precision").fill("REF@f16")
    page.get_by_role("combobox", name="Name").select_option("shift")
    expect(page.get_by_label("Shape of bits")).to_be_visible()
    page.get_by_label("Shape of x").fill("2")
    page.get_by_label("Shape of bits").fill("3")
    page.get_by_label("Drop expected").set_input_files(file("y.json", b'{"shape": [2]}'))
    press(page, "Run diff")
    expect(page.locator(".verdict h2")).to_have_text("The job failed")
    job = ok(server.client.get("/v2/jobs"))["jobs"][0]
    assert (job["device"], job["request"]["repeat"], job["brought"]) == ("PLANTED, REF@f16", 3, ["y.json"])

    follow(page, "Edit and run again")
    expect(page.locator(".choices :checked")).to_have_value("PLANTED")
    expect(page.get_by_label("Shape of x")).to_have_value("2")
    expect(page.locator(".files")).to_contain_text(["y.json"])
    page.get_by_label("Shape of bits").fill("2")
    press(page, "Run diff")
    expect(page.locator(".verdict h2")).to_have_text("Match")
    assert ended(server.client, ok(server.client.get("/v2/jobs"))["jobs"][0])["brought"] == ["y.json"]

    follow(page, "Edit and run again")
    page.reload()  # the tab forgets its files
    expect(page.get_by_text("That job was given y.json")).to_be_visible()
