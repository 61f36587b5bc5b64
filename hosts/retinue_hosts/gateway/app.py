"""The ASGI application: admits a request, answers it, and stops if its caller leaves."""

import time
import traceback
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from retinue import Retinue, Route

from . import chat_request, chat_response, defaults, generate
from .door import Door, fields_of, read_body
from .job import Answer, Job
from .outlet import Outlet
from .refusals import Refusal, misconfigured, stopped
from .relay import Relay, Show, logger
from .routing import Menu

_GENERATE, _CHAT, _MODELS = "/v1/generate", "/v1/chat/completions", "/v1/models"
_METHODS = {_GENERATE: "POST", _CHAT: "POST", _MODELS: "GET"}
_SCHEMA_THREADS = 2  # each competes with the event loop for the interpreter


class Gateway:
    """An ASGI application. Serve it, or mount it in another.

    Args:
        team: The application's team, which must be open while requests are served. Without one,
            the gateway opens its own at start-up, or for each request where it gets no lifespan.
        providers: The only ones that callers reach. A target or Route sets the default model.
        models: The allowlist, as "provider:model" with shell wildcards. None allows any model.
        fallbacks: Where a request goes when its provider fails.
        token: The access token, which callers send in `x-retinue-token`.
        hosted: Use only callers' keys.
        mock_fallback: Let the mock answer when every route fails.
        allowed_hosts: Names besides localhost by which a loopback server may be called, or "*".
        max_body: In bytes.
        max_concurrency: The most requests being answered at once.
        timeout: Seconds for one answer.
    """

    def __init__(
        self,
        team: Retinue | None = None,
        *,
        providers: Iterable[str | Route] = defaults.PROVIDERS,
        models: Iterable[str] | None = None,
        fallbacks: Iterable[str | Route] = (),
        token: str | None = None,
        hosted: bool = False,
        mock_fallback: bool = False,
        allowed_hosts: Iterable[str] = (),
        max_body: int = defaults.MAX_BODY,
        max_concurrency: int = defaults.MAX_CONCURRENCY,
        timeout: float = defaults.TIMEOUT,
    ) -> None:
        if any(isinstance(given, str) for given in (providers, models, fallbacks, allowed_hosts)):
            message = "Give providers, models, fallbacks and allowed_hosts as lists."
            raise misconfigured(message)
        if not all(limit > 0 for limit in (max_body, max_concurrency, timeout)):
            message = "The body size, the concurrency and the timeout must be above zero."
            raise misconfigured(message)
        self._team = team
        self._menu = Menu(providers, models, fallbacks, hosted)
        self._door = Door(token, hosted, allowed_hosts)
        self._keys: list[Any] | None = [] if hosted else None
        self._mock_fallback = mock_fallback
        self._max_body = max_body
        self._max_concurrency = max_concurrency
        self._timeout = timeout
        self._active: set[Outlet] = set()
        self._threads = anyio.CapacityLimiter(_SCHEMA_THREADS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await Router(lifespan=self._lifespan)(scope, receive, send)
            return
        request, outlet, began = Request(scope, receive), Outlet(send), time.monotonic()
        path = _own_path(scope)
        try:
            with suppress(ClientDisconnect):
                await self._serve(request, path, outlet)
        except Refusal as refusal:
            await outlet.refuse(refusal)
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True):
                await outlet.refuse(stopped())
            raise
        # Nothing that a caller wrote is logged: any of it could be a key.
        endpoint = path if path in _METHODS else "(other path)"
        logger.info("%s %s %.3f s", endpoint, outlet.status or "left", time.monotonic() - began)

    @asynccontextmanager
    async def _lifespan(self, app: object) -> AsyncIterator[None]:
        if self._team is not None:
            yield
            return
        async with Retinue(keys=self._keys) as self._team:
            try:
                yield
            finally:
                self._team = None

    async def _serve(self, request: Request, path: str, outlet: Outlet) -> None:
        self._door.admit(request)
        method = _METHODS.get(_MODELS if path.startswith(f"{_MODELS}/") else path)
        if method is None:
            raise Refusal(404, "NOT_FOUND", f"The endpoints are {', '.join(_METHODS)}.")
        if request.method != method:
            raise Refusal(405, "METHOD_NOT_ALLOWED", f"Use {method}.", {"allow": method})
        if method == "GET":
            await outlet.json(self._models(path.removeprefix(_MODELS).removeprefix("/")))
            return
        if self._is_full():
            message = f"This server answers {self._max_concurrency} requests at once: try again."
            raise Refusal(429, "TOO_MANY_REQUESTS", message, {"retry-after": "1"})
        self._active.add(outlet)
        try:
            fields = fields_of(await read_body(request, self._max_body))
            async with anyio.create_task_group() as group:
                group.start_soon(_cancel_on_disconnect, request.receive, group.cancel_scope)
                if refusal := await self._respond(request, path, fields, outlet):
                    await outlet.refuse(refusal)
                group.cancel_scope.cancel()
        finally:
            self._active.discard(outlet)

    def _is_full(self) -> bool:
        if len(self._active) >= self._max_concurrency:
            # A caller that has its whole answer may be back before that request is tidied away.
            self._active = {outlet for outlet in self._active if not outlet.ended}
        return len(self._active) >= self._max_concurrency

    def _models(self, target: str) -> dict[str, Any]:
        targets = self._menu.targets()
        if not target:
            return {"object": "list", "data": list(map(chat_response.model_entry, targets))}
        if target not in targets:
            raise Refusal(404, "MODEL_NOT_FOUND", f"That model is not listed: see {_MODELS}.")
        return chat_response.model_entry(target)

    async def _respond(
        self, request: Request, path: str, fields: dict[str, Any], outlet: Outlet
    ) -> Refusal | None:
        try:
            with anyio.move_on_after(self._timeout):
                if path == _CHAT:
                    await self._chat(request, fields, outlet)
                else:
                    answer = await self._answer(request, generate.read(fields), None, None)
                    await outlet.json(generate.render(answer))
                return None
            return Refusal(504, "TIMEOUT", f"No answer within {self._timeout:g} s: ask for less.")
        except Refusal as refusal:
            return refusal
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__))  # its text may quote a key
            logger.error("A request failed with %s\n%s", type(error).__name__, frames)
            return Refusal(500, "INTERNAL_ERROR", "The gateway failed: tell its operator.")

    async def _chat(self, request: Request, fields: dict[str, Any], outlet: Outlet) -> None:
        chat = chat_request.read(fields)
        job = chat_request.job_of(chat)
        scheme, _, credential = request.headers.get("authorization", "").partition(" ")
        bearer = credential.strip() if scheme.lower() == "bearer" else None
        if chat.stream:
            chunks = chat_response.Chunks(outlet, bool(chat.stream_options.include_usage))
            await chunks.finish(await self._answer(request, job, bearer, chunks.show))
        else:
            answer = await self._answer(request, job, bearer, None)
            await outlet.json(chat_response.completion(answer))

    async def _answer(
        self, request: Request, job: Job, bearer: str | None, show: Show | None
    ) -> Answer:
        plan = self._menu.choose(
            job.provider, job.model, request.headers, bearer, self._door.is_token
        )
        opened: Any = Retinue(keys=self._keys) if self._team is None else nullcontext(self._team)
        async with opened as team:
            relay = Relay(team, job, self._threads, show)
            answer = await relay.answer(plan, self._mock_fallback)
        return answer


def _own_path(scope: Scope) -> str:
    """The path below the mount point."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
