"""`retinue report`: an event log as one HTML page."""

import argparse
import sys
from pathlib import Path

from retinue_telemetry import read_log, render_report

from .exits import Exit, UsageError
from .failures import say


def run(arguments: argparse.Namespace) -> int:
    log = Path(arguments.log).expanduser()
    if not (events := read_log(log)):
        raise UsageError(f"{log} holds no events: write one with `retinue run --log FILE`.")
    page = render_report(events).encode()
    if arguments.output == "-":
        sys.stdout.buffer.write(page)
        return Exit.OK
    output = Path(arguments.output or log.with_suffix(".html")).expanduser()
    if output.exists() and output.samefile(log):
        raise UsageError(f"The page would replace the log {log}: name another file with -o.")
    try:
        output.write_bytes(page)
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.") from None
    say(f"Wrote {output}, from {len(events):,} events.")
    return Exit.OK
