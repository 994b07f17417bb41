"""Every option of the server. Each is also a `twinfer serve` flag and a TWINFER_* environment variable."""

import ipaddress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ByteSize, Field, FilePath, HttpUrl, PositiveFloat, PositiveInt, SecretStr, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from twinfer.service.service_links import is_service_link

GIB = 1 << 30


class _Environment(EnvSettingsSource):
    def __call__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__call__().items() if not is_service_link(name, value)}


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TWINFER_", env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    host: str = "127.0.0.1"
    """The address to listen on. Beyond loopback it needs --api-key or --no-auth."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    grpc_port: int | None = Field(None, ge=0, le=65535)
    """Also serve gRPC, on this port of the same host; 0 takes a free one."""
    models: Path = Path("models")
    """The folder that holds <name>/<version>/."""
    config: FilePath | None = None
    """An OpenVINO Model Server config.json. By default, the one in the model folder, if any."""
    examples: bool = False
    """Add the example models to the model folder. One that has been deleted stays away."""
    device: str = "CPU"
    """The device for requests and models that name none."""
    environments: str = ""
    """NAME=PYTHON for each other Python with openvino in it, whose plugins are +NAME/OV:CPU and so on."""
    warm_up: bool = False
    """Compile each model for its device before it is served, instead of on its first call."""

    ray: str | None = None
    """HOST:PORT of a Ray cluster whose nodes' devices are used. Needs the `ray` extra."""
    replicas: PositiveInt | None = None
    """With --ray, run as a Ray Serve application of this many replicas."""

    api_key: SecretStr | None = None
    """The key that every call but a health check must carry."""
    admin_key: SecretStr | None = None
    """A second key. With it set, only it may upload, delete, load and unload."""
    no_auth: bool = False
    """Listen beyond loopback without a key."""
    allowed_hosts: str = ""
    """Host names, with commas between, that a server without a key answers to besides localhost; * for any."""
    tls_cert: FilePath | None = None
    """Serve HTTPS, and gRPC over TLS, with this PEM certificate chain."""
    tls_key: FilePath | None = None
    """The certificate's private key, unless it is in the same file."""
    tls_client_ca: FilePath | None = None
    """Admit only clients whose certificate this authority signed."""

    max_body: ByteSize = ByteSize(GIB)
    """The largest request body or gRPC message, before and after decompression."""
    max_upload: ByteSize = ByteSize(32 * GIB)
    """The largest uploaded model, before and after unzipping."""
    max_queue: PositiveInt = 256
    """How many calls may wait for one model on one device."""
    timeout: PositiveFloat = 600.0
    """The seconds that a call may take, waiting and compiling included."""
    memory_budget: ByteSize | None = None
    """The memory that one device's executables may hold before idle ones are dropped. By default, half of all."""
    poll_interval: PositiveFloat = 1.0
    """The seconds between looks at the model folder and config.json."""
    drain_timeout: PositiveInt = 25
    """The seconds that calls in flight get to finish after SIGTERM."""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """debug, info, warning or error. Only debug logs successful reads and inferences."""
    otlp_endpoint: HttpUrl | None = None
    """Send OpenTelemetry traces to this OTLP/HTTP address. Needs the `otel` extra."""

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, _Environment(settings_cls)

    @model_validator(mode="after")
    def _refuse_unsafe_combinations(self) -> Self:
        if not (self.api_key or self.no_auth or is_loopback(self.host)):
            raise ValueError(
                f"listening on {self.host!r} lets other machines in: set TWINFER_API_KEY, or pass --no-auth"
            )
        if (self.tls_key or self.tls_client_ca) and not self.tls_cert:
            raise ValueError("--tls-key and --tls-client-ca need --tls-cert")
        if self.port and self.grpc_port == self.port:
            raise ValueError(f"--port and --grpc-port are both {self.port}, but each needs its own")
        if self.replicas and not (self.ray and self.port and not self.tls_client_ca):
            raise ValueError("--replicas needs --ray and a port other than 0, and cannot check --tls-client-ca")
        return self

    def resolve_memory_budget(self) -> int:
        """Return the bytes that each device's worker on this machine may hold."""
        from twinfer.runtime.workers import default_memory_budget  # `twinfer --help` needs no workers

        return int(self.memory_budget or default_memory_budget())

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    def url(self, port: int) -> str:
        return f"{'https' if self.tls_cert else 'http'}://{self.address(port)}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
