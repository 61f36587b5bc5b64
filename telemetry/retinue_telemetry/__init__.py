"""Subscribers that show what agents did and cost. OpenTelemetry is in `retinue_telemetry.otel`."""

from .console import Console
from .diagnostics import Diagnostics
from .event_log import EventLog, read_log
from .ledger import UsageLedger
from .log_bridge import LogBridge
from .report import render_report
from .terminal_text import neutralise

__all__ = [
    "Console",
    "Diagnostics",
    "EventLog",
    "LogBridge",
    "UsageLedger",
    "neutralise",
    "read_log",
    "render_report",
]
