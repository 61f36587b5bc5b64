"""The server: takes requests, judges them, and picks each one's answer."""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from ..listener import Listener
from .answers import Answer, Fail, Raw, Say, spelled_out
from .catalog import look_up
from .delivery import as_json, deliver
from .exchange import Exchange
from .routes import base_path, route, see
from .rules import reasons_to_refuse
from .seen import Seen


class VendorServer:
    """See the package's docstring."""

    def __init__(self, tls: bool = False) -> None:
        self.requests: list[Seen] = []
        self.refused: list[str] = []
        self.respond: Callable[[Seen], Answer] = lambda seen: Say("ok")
        self.window: int | None = None
        self.verify_signatures = True
        self.active = 0
        self.peak_active = 0
        self.ssl_context: ssl.SSLContext | None = None
        self.ca_pem: bytes | None = None
        self._tls = self._certify() if tls else None
        self._script: deque[Say | Fail | Raw] = deque()
        self._released = asyncio.Event()

    def __enter__(self) -> Self:
        self._listener = Listener(self._serve, self._tls)
        return self

    def __exit__(self, *raised: object) -> None:
        self._listener.close()

    @property
    def port(self) -> int:
        return self._listener.port

    @property
    def connections(self) -> int:
        return len(self._listener.open)

    def url(self, wire: str) -> str:
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}{base_path(wire)}"

    def script(self, *answers: Answer) -> None:
        self._script.extend([spelled_out(answer) for answer in answers])

    def release(self) -> None:
        released, self._released = self._released, asyncio.Event()
        self._listener.loop.call_soon_threadsafe(released.set)

    def _certify(self) -> ssl.SSLContext:
        import trustme

        authority = trustme.CA()
        self.ca_pem = authority.cert_pem.bytes()
        self.ssl_context = ssl.create_default_context(cadata=self.ca_pem.decode())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1", "localhost").configure_cert(context)
        return context

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        exchange = Exchange(reader, writer)
        while request := await exchange.receive():
            wire, action = route(request.method, request.path)
            seen = see(wire, action, *request, exchange.peer_port)
            released = self._released
            self.requests.append(seen)
            self.active += 1
            self.peak_active = max(self.peak_active, self.active)
            try:
                await deliver(exchange, seen, self._answer(seen), released)
            finally:
                self.active -= 1
            # Last, so that a client holding its whole answer never finds it still active.
            exchange.flush()

    def _answer(self, seen: Seen) -> Say | Fail | Raw:
        if not seen.action:
            unknown = f"No such address: {seen.method} {seen.path}"
            return Fail(404, unknown, body=b"" if seen.method == "HEAD" else None)
        if reasons := reasons_to_refuse(seen, verify_signatures=self.verify_signatures):
            self.refused += reasons
            return Fail(400, "; ".join(reasons))
        if seen.action != "generate":
            if self._script and not isinstance(self._script[0], Say):
                return self._script.popleft()
            return as_json(look_up(seen))
        if self.window is not None and len(seen.raw) / 4 > self.window:
            return Fail.context_length()
        answer = self._script.popleft() if self._script else self._ask(seen)
        if self.window is not None and isinstance(answer, Say):
            tokens = len(seen.raw) // 4
            return replace(
                answer, usage=(tokens, answer.usage[1]), cached=min(answer.cached, tokens)
            )
        return answer

    def _ask(self, seen: Seen) -> Say | Fail | Raw:
        try:
            return spelled_out(self.respond(seen))
        except Exception as error:
            self._listener.errors.append(error)
            return Fail(400, f"The test's respond function raised {error!r}")
