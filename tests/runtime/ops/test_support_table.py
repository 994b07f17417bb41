import runpy


def test_the_support_table_is_current(pytestconfig):
    script = runpy.run_path(str(pytestconfig.rootpath / "docs" / "make_ops_table.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run `make docs`"
