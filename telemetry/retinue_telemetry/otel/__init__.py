"""Spans and metrics under OpenTelemetry's GenAI conventions. Needs the `otel` extra."""

try:
    import opentelemetry.trace  # noqa: F401
except ImportError as error:
    raise ImportError(
        'OpenTelemetry is not installed. In a checkout of retinue, run: pip install ".[otel]"'
    ) from error

from .tracing import OpenTelemetry

__all__ = ["OpenTelemetry"]
