import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from retinue import Price, Retinue, Retry


@pytest.fixture
async def team():
    """As the shared one, but a token costs a tenth of a cent, except on Gemini's "unpriced"."""
    prices = dict.fromkeys(["openai-chat", "anthropic", "mock"], Price(1000, 1000))
    async with Retinue(retry=Retry(attempts=2, base_delay=0.001), prices=prices) as team:
        yield team


def plain(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [plain(item) for item in value.array_value.values]
    return getattr(value, kind)


def attributes(holder):
    return {pair.key: plain(pair.value) for pair in holder.attributes}


class Collector:
    """The OpenTelemetry SDK, exporting over OTLP/HTTP to a receiver on loopback."""

    def __init__(self):
        bodies = self.bodies = {"/v1/traces": [], "/v1/metrics": []}

        class Receiver(BaseHTTPRequestHandler):
            def do_POST(self):
                bodies[self.path].append(self.rfile.read(int(self.headers["content-length"])))
                self.send_response(200)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
        threading.Thread(target=self._server.serve_forever, args=(0.005,)).start()
        url = f"http://127.0.0.1:{self._server.server_port}/v1"
        self._traces = TracerProvider()
        self._traces.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{url}/traces")))
        self._metrics = MeterProvider(
            [PeriodicExportingMetricReader(OTLPMetricExporter(f"{url}/metrics"))]
        )
        self.providers = {"tracer_provider": self._traces, "meter_provider": self._metrics}
        self.tracer = self._traces.get_tracer("application")

    def spans(self):
        """Those received, in the order they started. `path` is the names from the root down."""
        self._traces.force_flush()
        received = {
            span.span_id: span
            for body in self.bodies["/v1/traces"]
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        }

        def path(span):
            if not span.parent_span_id:
                return span.name
            parent = received[span.parent_span_id]
            assert parent.trace_id == span.trace_id
            return f"{path(parent)} > {span.name}"

        return [
            SimpleNamespace(
                path=path(span), raw=span, attributes=attributes(span),
                parent=received.get(span.parent_span_id),
            )
            for span in sorted(received.values(), key=lambda span: span.start_time_unix_nano)
        ]  # fmt: skip

    def metrics(self):
        """Each metric's points, as (labels, sum)."""
        self._metrics.force_flush()
        request = ExportMetricsServiceRequest.FromString(self.bodies["/v1/metrics"][-1])
        return {
            metric.name: [(attributes(p), p.sum) for p in metric.histogram.data_points]
            + [(attributes(p), p.as_double or p.as_int) for p in metric.sum.data_points]
            for resource in request.resource_metrics
            for scope in resource.scope_metrics
            for metric in scope.metrics
        }

    def close(self):
        self._traces.shutdown()
        self._metrics.shutdown()
        self._server.shutdown()
        self._server.server_close()


@pytest.fixture
def collector():
    collector = Collector()
    yield collector
    collector.close()
