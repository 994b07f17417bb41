"""Requests made up from the OpenAPI document. None may get a 5xx, or a reply that the document does not describe.

THOROUGH=1 also tries every boundary of every schema, which takes tens of thousands of requests.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"

# With real names the requests get past the 404.
EXISTING = """
[parameters]
"path.name" = "shift"
"path.version" = "1"
"""


@pytest.mark.parametrize(
    ("config", "flags"),
    [(EXISTING, ["--exclude-operation-id", "delete", "--exclude-operation-id", "unload"]), ("", [])],
    ids=["a real model", "any name"],
)
def test_no_request_breaks_the_server(server, tmp_path, config, flags):
    (tmp_path / "schemathesis.toml").write_text(config)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", CHECKS]
    command += ["--suppress-health-check", "all", "--request-timeout", "300"]
    effort = ["--max-examples", "100"] if os.environ.get("THOROUGH") else ["--max-examples", "5", "--phases", "fuzzing"]
    assert subprocess.run([*command, *effort, *flags], cwd=tmp_path, check=False).returncode == 0
