"""An ONNX model from its upload to a finding in its conversion."""

import onnx_models
from console_steps import download, file, follow, model_files, open_html, press, run_diff
from playwright.sync_api import expect
from serving import adder


def test_external_data_goes_with_its_own_model(page, server):
    model = onnx_models.with_external_data("product.onnx_data").SerializeToString()
    data = file("product.onnx_data", onnx_models.WEIGHTS.tobytes())
    page.goto("/")
    chosen = [data, *model_files("beside", adder()), file("product.onnx", model), file("program.pt2", b"")]
    page.get_by_label("Drop a model").set_input_files(chosen)
    expect(page.get_by_text("program.pt2 was left out: a .pt2 can run code")).to_be_visible()
    expect(page.get_by_role("group", name="product.onnx").locator(".name")).to_have_text(["product.onnx", data["name"]])
    press(page, "Upload")
    follow(page, "product is uploaded as version 1")
    expect(page.locator(".heading")).to_contain_text("converted from ONNX")
    page.get_by_label("Or type values").fill('{"x": [[0, 1, 0, 0]]}')
    page.get_by_label("Device").select_option("REF")
    press(page, "Run")
    expect(page.get_by_role("group", name="y").locator("code")).to_have_text(["4.0", "5.0", "6.0", "7.0"])


def test_a_fault_of_the_converter_is_named_in_the_original(page, tmp_path):
    def assert_blames_the_resize(folder):
        expect(page.locator(".verdict.bad h2")).to_have_text("The converter gets shrink wrong")
        expect(page.locator(".facts")).to_contain_text("OpenVINO")
        expect(page.get_by_role("row", name="shrink")).to_contain_text("Resize")
        assert (download(page, tmp_path / folder) / "model.onnx").exists()

    page.goto("/")
    page.get_by_label("Drop a model").set_input_files(
        onnx_models.save(tmp_path / "resize.onnx", onnx_models.ANTIALIASED)
    )
    press(page, "Upload")
    follow(page, "Diff this model")
    run_diff(page, "REF")
    expect(page.locator(".verdict")).to_contain_text("REF differs from ORT:CPU")
    expect(page.locator(".verdict button")).to_have_text(["Triage REF"])
    press(page, "Triage REF")
    assert_blames_the_resize("served")
    open_html(page, tmp_path, "triage", "resize.onnx", "-d", "REF")
    assert_blames_the_resize("saved")
    expect(page).to_have_title("Triage of resize · twinfer")
