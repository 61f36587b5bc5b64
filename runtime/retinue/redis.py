"""A key source that reads Redis, so that keys can be rotated without a restart."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable
from typing import Self

import anyio
import anyio.to_thread

from .errors import StateError
from .state import RuntimeState

__all__ = ["RedisKeys"]

logger = logging.getLogger("retinue")

Namer = Callable[[str, RuntimeState], str | None]


class _LookUp:
    def __init__(self, expires: float) -> None:
        self.expires = expires
        self.value: str | None = None
        self.answered = False
        self.ended = anyio.Event()


class _Cache(threading.local):
    """One for each thread, because an event belongs to one event loop."""

    def __init__(self) -> None:
        self.look_ups: dict[str, _LookUp] = {}  # oldest first


class RedisKeys:
    """`Retinue(keys=[RedisKeys(url), environment_keys])`. Gives None if Redis is down or lacks it.

    Args:
        url: A redis://, rediss:// or unix:// URL.
        name: A key's name in Redis: a template of {provider}, {session_id} and {runtime_id}, or
            `fn(provider, state)`, which may return None for no look-up.
        cache_seconds: How long an answer is used, and how long Redis is left alone once it fails.
        timeout: Seconds to wait for a connection, and for an answer.
    """

    def __init__(
        self,
        url: str,
        *,
        name: str | Namer = "retinue:key:{provider}",
        cache_seconds: float = 5.0,
        timeout: float = 0.5,
    ) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            message = 'RedisKeys needs redis: run pip install ".[redis]" in retinue\'s checkout.'
            raise StateError("keys.extra.missing", message) from None
        if not (_is_seconds(cache_seconds) and _is_seconds(timeout) and timeout):
            raise StateError("keys.invalid", "Give cache_seconds from 0 up, and timeout above 0.")
        self._name = name if callable(name) else _namer(name)
        self._cache_seconds = cache_seconds
        self._cache = _Cache()
        self._retry_at = 0.0  # not 0 while Redis is down
        self._refusal = redis.ResponseError
        # The blocking client, in a thread, serves asyncio and trio alike.
        try:
            if re.search(r"://.*[/?#].*@", url):  # part of the password would become the address
                raise ValueError
            self._client = redis.Redis.from_url(
                url,
                socket_timeout=timeout,
                socket_connect_timeout=timeout,
                retry=Retry(NoBackoff(), 0),
                protocol=2,
            )
            self._client.connection_pool.make_connection()  # checks the URL's options, with no I/O
            return
        except (ValueError, TypeError, AttributeError, redis.RedisError):
            pass  # its text may quote the password
        raise StateError(
            "keys.invalid",
            "The Redis URL is malformed: write redis://:password@host:port/0, with any @, / or % "
            "in the password as %40, %2F or %25.",
        )

    async def __call__(self, provider: str, state: RuntimeState) -> str | None:
        name = self._name(provider, state)
        return None if name is None else await self._get(name)

    async def preferred_provider(self, name: str = "retinue:provider") -> str | None:
        """The "provider" or "provider:model" kept under `name`, for `spawn` or `update`."""
        return await self._get(name)

    def close(self) -> None:
        """Close the connections. A later look-up opens a new one."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def _get(self, name: str) -> str | None:
        look_ups = self._cache.look_ups
        while (known := look_ups.get(name)) is not None:
            if not known.ended.is_set():
                await known.ended.wait()
                if known.answered:
                    return known.value
            elif known.answered and time.monotonic() < known.expires:
                return known.value
            else:
                del look_ups[name]
        now = time.monotonic()
        if now < self._retry_at:
            return None
        _forget_expired(look_ups, now)
        own = look_ups[name] = _LookUp(now + self._cache_seconds)
        try:
            own.value = await anyio.to_thread.run_sync(self._fetch, name, abandon_on_cancel=True)
            own.answered = True
        finally:
            own.ended.set()  # if this caller was cancelled, one of those waiting asks again
        return own.value

    def _fetch(self, name: str) -> str | None:
        if time.monotonic() < self._retry_at:  # it failed while this waited for a thread
            return None
        try:
            value = self._client.get(name)
            text = value.decode() if isinstance(value, bytes) else value
        except (self._refusal, UnicodeError):
            logger.warning("Redis cannot give %r as text, so the next key source is asked.", name)
            return None
        except Exception as error:
            if not self._retry_at:
                failure = type(error).__name__  # its text may quote the URL
                logger.warning("Redis failed with %s, so the next key source is asked.", failure)
            self._retry_at = time.monotonic() + self._cache_seconds
            return None
        self._retry_at = 0.0
        return (text or "").strip() or None


def _is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _forget_expired(look_ups: dict[str, _LookUp], now: float) -> None:
    while look_ups:
        name, oldest = next(iter(look_ups.items()))
        if now < oldest.expires or not oldest.ended.is_set():
            return
        del look_ups[name]


def _namer(template: str) -> Namer:
    def name(provider: str, state: RuntimeState) -> str:
        ids = {"session_id": state.session_id, "runtime_id": state.runtime_id}
        return template.format(provider=provider, **ids)

    try:
        one, other = (name(p, RuntimeState(runtime_id="", provider=p, model="")) for p in "ab")
    except (AttributeError, LookupError, ValueError):
        one = other = ""
    if one == other:  # one vendor's key would be sent to another
        raise StateError(
            "keys.invalid",
            "Give name as fn(provider, state), or as a template that has {provider}, and no other "
            "field but {session_id} and {runtime_id}.",
        )
    return name
