import re

import pytest
from pydantic import ValidationError
from serving import adder, files_of, local_server, ok, refusal

from twinfer.service.settings import Settings


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def operations(client):
    for path, methods in ok(client.get("/openapi.json"))["paths"].items():
        yield from ((method.upper(), re.sub(r"{.*?}", "1", path)) for method in methods)


def test_a_bind_beyond_loopback_needs_a_key_or_the_flag(monkeypatch):
    assert Settings().host == "127.0.0.1"
    for host in ("0.0.0.0", "::", "example.invalid", ""):
        with pytest.raises(ValidationError, match="TWINFER_API_KEY"):
            Settings(host=host, admin_key="only for management")
    assert Settings(host="0.0.0.0", no_auth=True).api_key is None
    monkeypatch.setenv("TWINFER_API_KEY", "secret")
    assert "secret" not in repr(Settings(host="0.0.0.0"))


def test_with_a_key_only_health_checks_and_pages_are_open(models):
    with local_server(models, api_key="k") as client:
        answered = {path for method, path in operations(client) if client.request(method, path).status_code != 401}
        assert answered == {"/v2/health/live", "/v2/health/ready"}
        assert "wrong" in refusal(client.get("/v2", headers=bearer("K")), 401)
        ok(client.get("/v2", headers={"X-API-Key": "k"}))
        ok(client.post("/v2/models/m/versions", files=files_of(adder()), headers=bearer("k")), 201)


@pytest.mark.parametrize("keys", [{"api_key": "use", "admin_key": "manage"}, {"admin_key": "manage"}])
def test_only_the_admin_key_changes_what_is_served(models, keys):
    with local_server(models, **keys) as client:
        ok(client.post("/v2/models/m/versions", files=files_of(adder()), headers=bearer("manage")), 201)
        client.headers.update(bearer("use"))
        for path in (
            "/v2/models/m/versions",
            "/v2/repository/models/m/load",
            "/v2/repository/models/m/unload",
            "/v1/config/reload",
        ):
            assert "admin key" in refusal(client.post(path), 403)
        for method, path in (("DELETE", "models/m"), ("DELETE", "models/m/versions/1"), ("GET", "jobs/0/mended.zip")):
            assert "admin key" in refusal(client.request(method, f"/v2/{path}"), 403)
        assert [ok(client.get("/v2/access", headers=bearer(key)))["admin"] for key in ("use", "manage")] == [
            False,
            True,
        ]
        ok(client.get("/v2/models/m"))


@pytest.mark.parametrize(
    "origin", ["https://evil.invalid", "null", "http://localhost:9999", "http://localhost.evil.invalid"]
)
def test_a_foreign_page_cannot_call(client, origin):
    assert "Origin" in refusal(
        client.post("/v2/models/m/versions", files=files_of(adder()), headers={"Origin": origin}), 403
    )
    assert ok(client.get("/v2/models", headers={"Origin": "http://localhost"})) == {"models": []}


def test_a_rebound_name_cannot_call(models):
    with local_server(models, allowed_hosts="models.internal, Other") as client:
        for host in ("localhost:8000", "127.0.0.1", "[::1]:8000", "models.internal:80", "other"):
            ok(client.get("/v2", headers={"Host": host}))
        for host in ("evil.invalid", "localhost.evil.invalid", "127.0.0.1.evil.invalid", "[", ""):
            assert "--allowed-hosts" in refusal(
                client.get("/v2", headers={"Host": host, "Origin": f"http://{host}"}), 403
            )


def test_a_request_id_is_echoed_only_if_it_is_harmless(client):
    assert client.get("/v2", headers={"X-Request-ID": "abc-1"}).headers["X-Request-ID"] == "abc-1"
    assert client.get("/v3", headers={"X-Request-ID": "<a b>"}).headers["X-Request-ID"].isalnum()
