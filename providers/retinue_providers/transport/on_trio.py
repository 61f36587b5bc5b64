"""The pool under trio."""

import ssl
from collections.abc import Mapping

import anyio
import httpx2

from .exchange import Outgoing, broken, refused_by_proxy, silent_for

_FAILURES = (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError)


def default_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Response:
    def __init__(self, raw: httpx2.Response) -> None:
        self.status = raw.status_code
        self._raw = raw
        self._chunks = raw.aiter_bytes()

    @property
    def headers(self) -> Mapping[str, str]:
        return self._raw.headers

    async def read(self, patience: float) -> bytes:
        try:
            with anyio.fail_after(patience):
                return await anext(self._chunks, b"")
        except TimeoutError:
            failure = silent_for(patience)
        except _FAILURES as error:
            failure = broken(error)
        raise failure

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._chunks.aclose()
            await self._raw.aclose()


class Pool:
    def __init__(self, proxy_url: str | None, context: ssl.SSLContext) -> None:
        proxy = None
        if proxy_url is not None:
            secure = proxy_url.lower().startswith("https")
            proxy = httpx2.Proxy(proxy_url, ssl_context=context if secure else None)
        # The bare transport, not a client: it has no cookie jar and reads no variables.
        self._transport = httpx2.AsyncHTTPTransport(
            verify=context,
            trust_env=False,
            proxy=proxy,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100),
        )

    async def send(self, outgoing: Outgoing) -> _Response:
        try:
            request = httpx2.Request(
                outgoing.method, outgoing.url, headers=outgoing.headers, content=outgoing.body
            )
            with anyio.fail_after(outgoing.idle_timeout):
                raw = await self._transport.handle_async_request(request)
            raw.request = request
            return _Response(raw)
        except TimeoutError:
            failure = silent_for(outgoing.idle_timeout)
        except httpx2.ProxyError as error:
            status = str(error)[:3]
            failure = refused_by_proxy(int(status)) if status.isdecimal() else broken(error)
        except _FAILURES as error:
            failure = broken(error)
        raise failure

    async def aclose(self) -> None:
        await self._transport.aclose()
