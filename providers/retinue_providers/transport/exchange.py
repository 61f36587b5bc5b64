"""What the two HTTP clients have in common. Both fail with ProviderError alone."""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from ..classify import kind_of_status
from ..errors import ProviderError


class Outgoing(Struct, frozen=True):
    method: str
    url: str
    headers: Mapping[str, str]
    body: bytes
    idle_timeout: float

    def __repr__(self) -> str:
        return f"Outgoing({self.method} {self.url})"


class Response(Protocol):
    status: int

    @property
    def headers(self) -> Mapping[str, str]: ...

    async def read(self, patience: float) -> bytes:
        """The next bytes, or b"" at the end. Times out after `patience` seconds of silence."""

    async def aclose(self) -> None:
        """Give the connection back, or drop it if the body is unread. Safe under cancellation."""


class Pool(Protocol):
    """Connections through one proxy. It keeps no cookie, follows no redirect, never retries."""

    async def send(self, outgoing: Outgoing) -> Response: ...

    async def aclose(self) -> None: ...


def silent_for(seconds: float) -> ProviderError:
    return ProviderError(
        "timeout", f"No data for {seconds:g} s. If the model is slow, raise Retry(idle_timeout=)."
    )


def broken(error: BaseException) -> ProviderError:
    return ProviderError("connection", f"The connection failed: {type(error).__name__}: {error}")


def refused_by_proxy(status: int) -> ProviderError:
    kind = "connection" if status < 400 else kind_of_status(status)
    message = f"The proxy refused the tunnel with HTTP {status}: check its URL and credentials."
    return ProviderError(kind, message, status=status)
