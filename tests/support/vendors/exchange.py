"""HTTP/1.1 on one connection: requests in, and responses out with control over each write."""

import asyncio
from collections.abc import Mapping
from http.client import responses
from typing import NamedTuple

import h11

from .frames import new_id


class Request(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]
    raw: bytes


class Exchange:
    """Holds what is sent until `flush`, so that an answer with no pauses costs one write."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._http = h11.Connection(h11.SERVER)
        self._unsent: list[bytes] = []
        self.peer_port: int = (writer.get_extra_info("peername") or ("", 0))[1]

    async def receive(self) -> Request | None:
        """The next request, or None when the connection can carry no more."""
        if self._http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self._http.start_next_cycle()
        if self._http.our_state is not h11.IDLE:
            return None
        head = await self._next()
        if not isinstance(head, h11.Request):
            return None
        chunks = []
        while isinstance(event := await self._next(), h11.Data):
            chunks.append(event.data)
        if not isinstance(event, h11.EndOfMessage):
            return None
        headers: dict[str, str] = {}
        for encoded_name, encoded_value in head.headers:
            name, value = encoded_name.decode(), encoded_value.decode("latin-1")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        return Request(head.method.decode(), head.target.decode(), headers, b"".join(chunks))

    async def _next(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self._reader.read(1 << 16))
        except h11.RemoteProtocolError:
            return None
        return event

    def start(
        self,
        status: int,
        content_type: str,
        headers: Mapping[str, str] | None,
        length: int | None = None,
    ) -> None:
        """Begins a response, which is chunked unless it has a length."""
        fields = {"content-type": content_type, "set-cookie": f"visit={new_id('')}; Path=/"}
        if length is not None:
            fields["content-length"] = str(length)
        fields |= {name.lower(): str(value) for name, value in (headers or {}).items()}
        reason = responses.get(status, "Error")
        self._queue(h11.Response(status_code=status, headers=list(fields.items()), reason=reason))

    def send(self, chunk: bytes) -> None:
        if chunk:
            self._queue(h11.Data(chunk))

    def end(self) -> None:
        self._queue(h11.EndOfMessage())

    def flush(self) -> None:
        if self._unsent and not self._writer.is_closing():
            self._writer.write(b"".join(self._unsent))
        self._unsent.clear()

    async def pause(self, seconds: float) -> None:
        self.flush()
        await asyncio.sleep(seconds)

    def _queue(self, event: h11.Event) -> None:
        self._unsent.append(self._http.send(event) or b"")
