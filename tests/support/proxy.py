"""A forwarding HTTP proxy that reaches only loopback.

    with Proxy("user", "secret") as proxy, VendorServer() as server:
        ...  # send a request through proxy.url
        assert proxy.carried(server.requests[0])

It serves absolute-URI requests and CONNECT, and answers 407 to wrong credentials, 403 to a
destination that is not loopback and 502 when nothing listens there. `seen` lists every request
made to it, `connections` counts open client sockets, and `upstream_ports` holds the local port of
each connection that it made.
"""

import asyncio
import base64
import contextlib
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Protocol, Self
from urllib.parse import quote, urlsplit, urlunsplit

import h11

from .listener import Listener


@dataclass
class Proxied:
    method: str
    target: str
    headers: dict[str, str] = field(repr=False)
    refusal: int | None = None  # the status that the proxy itself answered with


class _FromPort(Protocol):
    port: int


class Proxy:
    def __init__(self, username: str | None = None, password: str | None = None) -> None:
        self.seen: list[Proxied] = []
        self.upstream_ports: set[int] = set()
        self._userinfo, self._authorization = "", None
        if username is not None:
            self._userinfo = f"{quote(username, safe='')}:{quote(password or '', safe='')}@"
            token = base64.b64encode(f"{username}:{password or ''}".encode()).decode()
            self._authorization = f"Basic {token}"

    def __enter__(self) -> Self:
        self._listener = Listener(self._serve)
        return self

    def __exit__(self, *raised: object) -> None:
        self._listener.close()

    @property
    def port(self) -> int:
        return self._listener.port

    @property
    def url(self) -> str:
        return f"http://{self._userinfo}127.0.0.1:{self.port}"

    @property
    def connections(self) -> int:
        return len(self._listener.open)

    def carried(self, seen: _FromPort) -> bool:
        """Whether a request that a server saw came through this proxy."""
        return seen.port in self.upstream_ports

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        upstream = _Upstream(writer, self.upstream_ports)
        try:
            pending = b""
            while received := await _receive(reader, pending):
                head, body, pending = received
                headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
                request = Proxied(head.method.decode(), head.target.decode(), headers)
                self.seen.append(request)
                request.refusal = await self._connect(request, upstream)
                if request.refusal:
                    writer.write(_refusal(request.refusal))
                    return
                if request.method == "CONNECT":
                    writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                    upstream.writer.write(pending)
                    await _copy(reader, upstream.writer)
                    return
                upstream.writer.write(_origin_form(request, body))
        finally:
            upstream.close()

    async def _connect(self, request: Proxied, upstream: "_Upstream") -> int | None:
        given = request.headers.get("proxy-authorization")
        if self._authorization and given != self._authorization:
            return 407
        address = urlsplit(f"//{request.target}" if request.method == "CONNECT" else request.target)
        if address.hostname not in ("127.0.0.1", "localhost"):
            return 403
        try:
            await upstream.connect(address.port or 80)
        except OSError:
            return 502
        return None


class _Upstream:
    """One client's connection onward, whose bytes flow straight back to that client."""

    def __init__(self, client: asyncio.StreamWriter, local_ports: set[int]) -> None:
        self._client, self._local_ports = client, local_ports
        self._port: int | None = None

    async def connect(self, port: int) -> None:
        if port == self._port:
            return
        self.close()
        # Binding first draws the port from a range that other connections seldom use, so that a
        # later direct connection is not mistaken for this one.
        reader, self.writer = await asyncio.open_connection(
            "127.0.0.1", port, local_addr=("127.0.0.1", 0)
        )
        self._port = port
        self._local_ports.add(self.writer.get_extra_info("sockname")[1])
        self._relay = asyncio.create_task(self._relay_from(reader))

    async def _relay_from(self, reader: asyncio.StreamReader) -> None:
        await _copy(reader, self._client)
        self._client.close()

    def close(self) -> None:
        if self._port is not None:
            self._port = None
            self._relay.cancel()
            self.writer.close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(ConnectionError):
        while chunk := await reader.read(1 << 16):
            writer.write(chunk)
            await writer.drain()


async def _receive(
    reader: asyncio.StreamReader, pending: bytes
) -> tuple[h11.Request, bytes, bytes] | None:
    """The next request's head, its body and the bytes that followed it."""
    parser, head, body = h11.Connection(h11.SERVER), None, bytearray()
    if pending:
        parser.receive_data(pending)
    with contextlib.suppress(h11.RemoteProtocolError):
        while not isinstance(event := parser.next_event(), h11.ConnectionClosed):
            if isinstance(event, h11.Request):
                head = event
            elif isinstance(event, h11.Data):
                body += event.data
            elif head and isinstance(event, h11.EndOfMessage):
                return head, bytes(body), parser.trailing_data[0]
            else:
                parser.receive_data(await reader.read(1 << 16))
    return None


def _origin_form(request: Proxied, body: bytes) -> bytes:
    path = urlunsplit(("", "", *urlsplit(request.target)[2:])) or "/"
    dropped = ("proxy-authorization", "proxy-connection", "transfer-encoding")
    headers = request.headers | {"content-length": str(len(body))}
    lines = [f"{name}: {value}" for name, value in headers.items() if name not in dropped]
    return (
        "\r\n".join([f"{request.method} {path} HTTP/1.1", *lines, "", ""]).encode("latin-1") + body
    )


def _refusal(status: int) -> bytes:
    challenge = 'Proxy-Authenticate: Basic realm="test"\r\n' if status == 407 else ""
    line = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"
    return f"{line}\r\n{challenge}Content-Length: 0\r\nConnection: close\r\n\r\n".encode()
