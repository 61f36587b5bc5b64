"""A loopback listener on a thread and event loop of its own, for any kind of test to talk to."""

import asyncio
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable
from typing import cast

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class Listener:
    """Runs `handler` for each connection, and cancels it when the client leaves."""

    def __init__(self, handler: Handler, tls: ssl.SSLContext | None = None) -> None:
        self._handler, self._tls = handler, tls
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.port: int = self._socket.getsockname()[1]
        self.open: set[asyncio.Transport] = set()
        self.errors: list[BaseException] = []
        self.loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="test-listener", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Drops every connection, then raises what a handler raised, if one did."""
        if self._thread.is_alive():
            self.loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()
        if self.errors:
            raise self.errors[0]

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._listen())

    async def _listen(self) -> None:
        server = await self.loop.create_server(
            lambda: _Connection(self), sock=self._socket, ssl=self._tls, backlog=4096
        )
        await self._stopping.wait()
        # Sockets already accepted take a few turns of the loop to reach `open`.
        self.loop.remove_reader(self._socket)
        for _ in range(4):
            await asyncio.sleep(0)
        server.close()
        for transport in list(self.open):
            transport.abort()
        await asyncio.sleep(0)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await self._handler(reader, writer)
        except (ConnectionError, ssl.SSLError, asyncio.IncompleteReadError):
            pass  # the client left
        except Exception as error:
            self.errors.append(error)
        finally:
            writer.close()


class _Connection(asyncio.StreamReaderProtocol):
    def __init__(self, listener: Listener) -> None:
        self.reader = asyncio.StreamReader()
        self.listener = listener
        super().__init__(self.reader)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.listener.open.add(self.transport)
        writer = asyncio.StreamWriter(self.transport, self, self.reader, self.listener.loop)
        self.task = asyncio.create_task(self.listener.serve(self.reader, writer))

    def eof_received(self) -> bool:
        return False  # a client that has stopped sending has left

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(None)
        self.listener.open.discard(self.transport)
        self.task.cancel()
