"""OpenTelemetry traces: one span for each request, and only if the operator names a collector."""

from typing import TYPE_CHECKING

from fastapi.telemetry import TelemetryConfig

from twinfer.runtime.errors import InputError
from twinfer.service.settings import Settings

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider


def provider(settings: Settings) -> "TracerProvider | None":
    if settings.otlp_endpoint is None:
        return None
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise InputError("--otlp-endpoint needs twinfer's `otel` extra: pip install '.[otel]'") from None
    endpoint = str(settings.otlp_endpoint).rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
    traces = TracerProvider(resource=Resource.create({"service.name": "twinfer"}))
    traces.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
    return traces


def name_span(method: str, route: str) -> None:
    """Name the request's span as FastAPI's router would, for a request that does not pass through it."""
    from opentelemetry.trace import get_current_span

    span = get_current_span()
    span.set_attribute("http.route", route)
    span.update_name(f"{method} {route}")


def telemetry(traces: "TracerProvider | None") -> TelemetryConfig:
    return TelemetryConfig(
        tracer_provider=traces,
        tracing=traces is not None,
        operation_spans=False,
        metrics=False,
        logs=False,
        auto_configure=False,
    )
