import pytest
from pydantic import ValidationError

from twinfer.service.settings import Settings


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_the_variables_of_kubernetes_services_are_not_options(monkeypatch, protocol):
    defaults = Settings()
    link = f"{protocol}://127.0.0.1:80"
    services = ["TWINFER", "TWINFER_GRPC", *(f"TWINFER_{name.upper()}" for name in Settings.model_fields)]
    for service in services:
        port = f"{service}_PORT_80_{protocol.upper()}"
        injected = {
            f"{service}_SERVICE_HOST": "127.0.0.1",
            f"{service}_SERVICE_PORT": "80",
            f"{service}_SERVICE_PORT_HTTP": "80",
            f"{service}_PORT": link,
            port: link,
            f"{port}_PROTO": protocol,
            f"{port}_PORT": "80",
            f"{port}_ADDR": "127.0.0.1",
        }
        for name, value in injected.items():
            monkeypatch.setenv(name, value)
    assert Settings() == defaults
    assert Settings(port=9000).port == 9000


def test_any_other_bad_port_is_refused(monkeypatch):
    with pytest.raises(ValidationError, match="port"):
        Settings(port="tcp://127.0.0.1:80")
    monkeypatch.setenv("TWINFER_PORT", "eighty")
    with pytest.raises(ValidationError, match="port"):
        Settings()
