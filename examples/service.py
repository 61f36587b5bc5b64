"""A web service in which each tenant has its own agents, key, budget, approvals and events.

    pip install ".[serve]"
    ACME_TOKEN=a GLOBEX_TOKEN=g python examples/service.py

    alias acme='curl -H "Authorization: Bearer a"'
    acme -N localhost:8000/events &
    acme localhost:8000/messages -d '{"prompt": "Refund order 7."}' &
    acme localhost:8000/status
    acme localhost:8000/approvals -d '{"id": "ID FROM THE STATUS", "approve": true}'

ACME_API_KEY and GLOBEX_API_KEY are the tenants' Anthropic keys. A tenant without one gets scripted
answers, offline. Stop or kill it while an approval is pending: it asks again when it is back.
"""

import argparse
import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from retinue import (
    Agent,
    ApprovalRequest,
    Approve,
    Deny,
    LimitError,
    Limits,
    Retinue,
    RetinueError,
    RuntimeState,
    StateError,
    Subagent,
    ToolContext,
    tool,
)
from retinue.testing import Call, Script, SeenRequest

TENANTS = ("acme", "globex")
log = logging.getLogger("service")


@tool(approval=True)
def refund(context: ToolContext, order: str) -> str:
    """Refund an order."""
    with open(context.deps, "a", encoding="utf-8") as ledger:
        print(msgspec.json.encode(order).decode(), file=ledger)
    return "Refunded."


SUBAGENTS = [
    Subagent("cashier", "Refunds orders.", tools=[refund]),
    Subagent("writer", "Drafts replies to customers."),
]


def scripted_model(request: SeenRequest) -> str | Call:
    last = request.messages[-1]
    if last.role == "tool":
        return f"[scripted] {last.text.removeprefix('[scripted] ')}"
    if "task" in request.tools:
        subagent = "cashier" if "refund" in last.text.lower() else "writer"
        return Call("task", {"subagent": subagent, "prompt": last.text})
    if "refund" in request.tools:
        return Call("refund", {"order": last.text})
    return f"[scripted] A draft for: {last.text}"


def api_key(tenant: str) -> str | None:
    return os.environ.get(f"{tenant.upper()}_API_KEY") or None


def tenant_key(provider: str, state: RuntimeState) -> str | None:
    # Subagents inherit the session id, so they spend their own tenant's key too.
    return api_key(state.session_id) if provider == "anthropic" else None


@dataclass
class Tenant:
    name: str
    token: str = field(repr=False)
    lead: Agent = field(init=False)
    pending: dict[str, tuple[object, asyncio.Future[bool]]] = field(default_factory=dict)
    listeners: set[asyncio.Queue[object]] = field(default_factory=set)

    async def start(self, team: Retinue, folder: Path, budget: int) -> None:
        provider = "anthropic" if api_key(self.name) else "mock"
        ledger = folder / f"{self.name}-refunds.jsonl"
        if any(agent.runtime_id == self.name for agent in await team.stored()):
            self.lead = await team.restore(
                self.name, subagents=SUBAGENTS, approver=self.ask_a_person, deps=ledger
            )
        else:
            self.lead = team.spawn(
                provider,
                runtime_id=self.name,
                instructions="You run a support desk. Delegate to your subagents.",
                subagents=SUBAGENTS,
                approver=self.ask_a_person,
                deps=ledger,
            )
        # A restored agent has its stored provider and limits, which may be out of date.
        self.lead.update(provider)
        self.lead.limits = Limits(tokens=budget)
        self.lead.subscribe(self.publish, tree=True)
        if provider == "mock":
            log.warning("%s has no API key, so its answers are scripted.", self.name)

    async def finish_interrupted_turn(self) -> None:
        try:
            if self.lead.unfinished:
                await self.lead.proceed()
        except RetinueError as error:
            log.warning("%s could not carry on: %s", self.name, error)

    async def ask_a_person(self, request: ApprovalRequest) -> Approve | Deny:
        approval_id = secrets.token_hex(8)
        question = {"id": approval_id, "tool": request.name, "arguments": request.arguments}
        answer = asyncio.get_running_loop().create_future()
        self.pending[approval_id] = question, answer
        # Not retinue's ApprovalRequested: that comes earlier, before an answer could be accepted.
        self.publish({"type": "ApprovalPending", **question})
        try:
            return Approve() if await answer else Deny("A person refused.")
        finally:
            del self.pending[approval_id]

    def publish(self, event: object) -> None:
        for queue in list(self.listeners):
            if queue.full():  # end a stalled listener's stream, so that it never holds up an agent
                self.listeners.remove(queue)
            else:
                queue.put_nowait(event)

    async def listen(self) -> AsyncIterator[bytes]:
        queue: asyncio.Queue[object] = asyncio.Queue(10_000)
        self.listeners.add(queue)
        try:
            yield b": listening\n\n"
            while queue in self.listeners:
                yield b"data: " + msgspec.json.encode(await queue.get()) + b"\n\n"
        finally:
            self.listeners.discard(queue)


class Question(msgspec.Struct):
    prompt: str


class Decision(msgspec.Struct):
    id: str
    approve: bool


def tenant_of(request: Request) -> Tenant:
    given = request.headers.get("authorization", "").encode()
    tenants: list[Tenant] = request.app.state.tenants
    for tenant in tenants:
        if secrets.compare_digest(given, f"Bearer {tenant.token}".encode()):
            return tenant
    raise HTTPException(401, "Send your token as 'Authorization: Bearer TOKEN'.")


async def post_message(request: Request) -> Response:
    lead = tenant_of(request).lead
    question = msgspec.json.decode(await request.body(), type=Question)
    # Shielded, so that a shutdown suspends the turn with the team instead of cancelling it here.
    reply = await asyncio.shield(lead.ask(question.prompt))
    return JSONResponse({"text": reply.text, "scripted": reply.provider == "mock"})


async def post_approval(request: Request) -> Response:
    pending = tenant_of(request).pending
    decision = msgspec.json.decode(await request.body(), type=Decision)
    _, answer = pending.get(decision.id, (None, None))
    if answer is None or answer.done():
        raise HTTPException(404, "No such approval is pending. GET /status lists those that are.")
    answer.set_result(decision.approve)
    return Response(status_code=204)


async def get_status(request: Request) -> Response:
    tenant = tenant_of(request)
    return JSONResponse(
        {
            "approvals": [question for question, _ in tenant.pending.values()],
            "history": [{"role": said.role, "text": said.text} for said in tenant.lead.history],
            "tokens": tenant.lead.tree_usage.total_tokens,
        }
    )


async def get_events(request: Request) -> Response:
    return StreamingResponse(tenant_of(request).listen(), media_type="text/event-stream")


async def explain(request: Request, error: Exception) -> Response:
    statuses = {LimitError: 402, StateError: 400, msgspec.DecodeError: 400}
    status = next((code for kind, code in statuses.items() if isinstance(error, kind)), 502)
    return JSONResponse({"error": str(error)}, status)


def create_app(tenants: list[Tenant], folder: Path, budget: int) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with Retinue(
            store=folder / "agents.db",
            keys=[tenant_key],  # without environment_keys, nobody can spend the operator's key
            providers={"mock": Script(then=scripted_model, record=False)},
        ) as team:
            for tenant in tenants:
                await tenant.start(team, folder, budget)
            # In the background: these turns may wait for an approval, which needs the server up.
            turns = [asyncio.create_task(each.finish_interrupted_turn()) for each in tenants]
            yield
        await asyncio.gather(*turns)

    app = Starlette(
        routes=[
            Route("/messages", post_message, methods=["POST"]),
            Route("/approvals", post_approval, methods=["POST"]),
            Route("/status", get_status),
            Route("/events", get_events),
        ],
        exception_handlers={RetinueError: explain, msgspec.DecodeError: explain},
        lifespan=lifespan,
    )
    app.state.tenants = tenants
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description="A support desk for two tenants.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--data", type=Path, default=Path("service-data"), help="a folder")
    parser.add_argument("--budget", type=int, default=200_000, help="tokens for each tenant")
    options = parser.parse_args()
    tokens = {name: os.environ.get(f"{name.upper()}_TOKEN", "") for name in TENANTS}
    if not all(tokens.values()) or len(set(tokens.values())) < len(tokens):
        parser.error("set ACME_TOKEN and GLOBEX_TOKEN to two different secrets")
    options.data.mkdir(parents=True, exist_ok=True)
    app = create_app([Tenant(*pair) for pair in tokens.items()], options.data, options.budget)
    # Event streams and pending approvals never end by themselves, so shutdown cannot wait for them.
    uvicorn.run(app, port=options.port, timeout_graceful_shutdown=1)


if __name__ == "__main__":
    main()
