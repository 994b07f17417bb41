"""Bringing tensors to a diff, and reading its values and its error map."""

import io
import json

import numpy as np
from building import layer, model
from console_steps import (
    PHONE,
    cells_of,
    choose_devices,
    drawn,
    file,
    forgive,
    marked_up,
    npy,
    open_diff,
    press,
    run_diff,
)
from playwright.sync_api import expect
from serving import adder, echo, upload

from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType

CLIPPED = """cells => cells.filter(cell => {
    const [own, frame] = [cell, cell.closest(".scroll")].map(each => each.getBoundingClientRect());
    return own.right > frame.right + 1 || cell.scrollWidth > cell.clientWidth + 4;
}).length"""


def open_pair(page, server, name, dtype, actual, expected):
    upload(server.client, name, echo(dtype))
    open_diff(page, server, name, [("input", npy(np.array(actual))), ("expected", npy(np.array(expected)))])


def test_slices_by_keyboard_and_by_dragging_move_the_values(page, server, plant):
    plant(("Sin", "element"))
    upload(server.client, "sliced", marked_up())
    open_diff(page, server, "sliced", devices=["PLANTED"])
    expect(page.get_by_label("Slice", exact=True)).to_have_value("2,:,:")
    page.get_by_label("Index on axis 0").press("ArrowLeft")
    assert not cells_of(page, "mismatched", "slice 1,:,:")
    expect(page.get_by_text("No mismatch in this slice")).to_be_visible()
    page.get_by_label("Only mismatches").uncheck()
    expect(page.locator(".values td").first).to_have_text("[1, 0, 0]")

    page.get_by_label("Index", exact=True).fill("0 4 99")
    press(page, "Go to index")
    expect(page.get_by_role("alert").filter(visible=True)).to_contain_text("no index of the shape [3, 6, 16]")
    page.get_by_label("Index", exact=True).fill("[0, 4, 9]")
    press(page, "Go to index")
    expect(page.locator(".values td").first).to_have_text("[0, 4, 9]")
    expect(page.get_by_label("Slice", exact=True)).to_have_value("0,:,:")

    page.get_by_label("Axis 0", exact=True).select_option("worst")
    assert cells_of(page, "mismatched", "slice *,:,:") == [[5, 15]]
    (area := page.get_by_role("img", name="The absolute error").locator(".nsewdrag")).scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + 0.53 * box["width"], box["y"] + 0.58 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.98 * box["width"], box["y"] + 0.98 * box["height"], steps=4)
    page.mouse.up()
    assert cells_of(page, "mismatched", "slice *,3:6,8:16") == [[2, 7]]
    expect(page.locator(".values td").first).to_have_text("[0, 3, 8]")


def test_a_small_mismatch_looks_like_no_exact_value(page, server):
    open_pair(page, server, "small", DType.f32, [[1, 1.01, 6, np.nan, 1 + 1e-7]], [[1.0] * 5])
    kinds = ["exact", "within tolerance", "mismatched", "NaN or infinity"]
    assert [cells_of(page, kind) for kind in kinds] == [[[0, 0]], [[0, 4]], [[0, 1], [0, 2]], [[0, 3]]]
    for theme in ("Dark theme", "Light theme"):
        press(page, theme)
        shades = {
            trace["name"]: [bytes.fromhex(shade[1:]) for _, shade in trace["colorscale"]]
            for trace in drawn(page, "The absolute error")
        }
        for wrong in shades["mismatched"]:
            for right in shades["exact"] + shades["within tolerance"]:
                assert np.linalg.norm(np.subtract(list(wrong), list(right))) > 150


def test_wide_integers_are_whole_on_a_phone(page, server):
    page.set_viewport_size(PHONE)
    shape = (1, 1, 1, 2)
    open_pair(
        page, server, "phone", DType.u64, np.full(shape, 2**64 - 1, np.uint64), np.full(shape, 2**64 - 2, np.uint64)
    )
    expect(page.locator(".values mark").first).to_have_text(str(2**64 - 1))
    page.wait_for_function("() => document.querySelector('.values.stacked')")
    assert page.locator("td").evaluate_all(CLIPPED) == 0


def test_strings_are_quoted(page, server):
    open_pair(page, server, "strings", DType.string, ["", "a\u200b"], [" ", "a"])
    expect(page.locator(".values mark")).to_have_count(2)
    assert page.locator(".values td").all_text_contents() == ["[0]", '" "', '""', "[1]", '"a"', '"a\\u{200b}"']


def test_brought_files_keep_every_digit(page, server):
    upload(server.client, "wide", adder(dtype=DType.u64))
    page.goto("/#/diff/wide")
    page.get_by_label("Drop inputs").set_input_files(file("given.npy", npy(np.array([2**64 - 2, 1], np.uint64))))
    page.get_by_label("Drop expected").set_input_files(file("y.json", json.dumps({"y0": [2**64 - 2, 2]}).encode()))
    run_diff(page, "REF")
    expect(page.locator(".values td")).to_have_text(["[0]", str(2**64 - 2), str(2**64 - 1)])


def test_complex_values_are_pairs(page, server, plant):
    upload(server.client, "complex", echo(DType.f32, (1, 2)))
    open_diff(page, server, "complex", [("input", npy(np.array([1.5 - 2j], np.complex64)))], devices=["PLANTED"])
    page.get_by_label("As complex pairs").check()
    expect(page.locator(".values td")).to_have_text(["[0]", "(1.5, -2.0)", "(1.5, -2.0)"])


def test_an_empty_file_is_refused_by_name(page):
    np.savez(archive := io.BytesIO())
    page.goto("/#/diff/shift")
    choose_devices(page, "REF")
    for zone, name, content in [
        ("inputs", "x.npy", b""),
        ("expected", "y.json", b"{}"),
        ("expected", "y.npz", archive.getvalue()),
    ]:
        page.get_by_label(f"Drop {zone}").set_input_files(file(name, content))
        press(page, "Run diff")
        expect(page.get_by_role("alert")).to_contain_text(f"{name}: the file")
        press(page, f"Remove {name}")
    forgive(page, 400)


def test_each_npy_goes_to_an_input_of_its_own(page, server):
    a, b = (parameter(name, DType.i64, (1,)) for name in "ab")
    upload(server.client, "pair", model([a, b], layer("Subtract", a, b)))
    page.goto("/#/diff/pair")
    page.get_by_label("Drop inputs").set_input_files([file("other.npy", npy([1])), file("A.npy", npy([10]))])
    page.get_by_label("Tensor for other.npy").select_option(label="a")
    run_diff(page, "REF")
    expect(page.get_by_role("alert")).to_have_text("A.npy and other.npy are both for a.")
    press(page, "Remove other.npy")
    page.get_by_label("Drop inputs").set_input_files(file("other.npy", npy([1])))
    page.get_by_label("Drop expected").set_input_files(file("y.npy", npy([9])))
    press(page, "Run diff")
    expect(page.locator(".verdict h2")).to_have_text("Match")
