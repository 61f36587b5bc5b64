"""Gets one job answered by an agent that lives only as long as the request."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio
import anyio.to_thread
import msgspec

from retinue import (
    Agent,
    Limits,
    Message,
    OutputError,
    ProviderError,
    Reply,
    Retinue,
    RetinueError,
    Route,
)
from retinue.events import ApiError, ApiRequest, TextDelta, TextWithdrawn, ToolCalled

from .job import Answer, Job
from .refusals import Refusal, is_provider_failure, refusal_for, stopped
from .routing import Plan
from .validation import AnswerCheck

logger = logging.getLogger("retinue.gateway")

Show = Callable[[str, str, str], Awaitable[None]]  # provider, model, text

_CORRECTIONS = 2
# A caller may ask for repeated text, and their own tool loop is theirs to judge.
_LIMITS = Limits(steps=8, repeats=None)
# The conversation is the caller's, so it is never summarised to fit.
_NO_COMPACTION = {"context_window": 2**40}
_MUST_CALL = "Answer by calling one of your tools, not with text."
# Where a provider can force a call. Anthropic's newest models cannot, and are only told to.
_FORCING: dict[str, dict[str, Any]] = {
    "gemini": {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}},
    **{
        name: {"tool_choice": "required"}
        for name in ("openai", "openai-chat", "groq", "mistral", "vllm")
    },
}


class Relay:
    def __init__(
        self, team: Retinue, job: Job, threads: anyio.CapacityLimiter, show: Show | None
    ) -> None:
        self._team = team
        self._job = job
        self._threads = threads
        # Text that may yet be rejected is held back, since a stream cannot unsay it.
        self._show = None if job.schema is not None or job.must_call else show
        self._shown = False
        self._check: AnswerCheck | None = None
        self._target = ("", "")
        self._calling: Message | None = None
        self._overflow: ProviderError | None = None

    async def answer(self, plan: Plan, mock: bool) -> Answer:
        """Raises Refusal."""
        if self._job.schema is not None:
            self._check = await self._off_the_loop(AnswerCheck, self._job.schema)
        try:
            return await self._ask(plan.routes)
        except RetinueError as error:
            provider = self._target[0]
            refusal = refusal_for(error, provider, self._target in plan.own_key)
            failed = is_provider_failure(error)
            if failed or refusal.status == 503:
                # Not the message: a provider may quote a part of the key, or the prompt.
                status = getattr(error, "status", None)
                logger.warning("%s failed: %s, status %s", provider, error.code, status)
        if mock and failed and not self._shown:
            try:
                return await self._ask([Route.of("mock")])
            except Exception:  # whatever stopped it, the real failure is the one to report
                logger.warning("The mock cannot satisfy the request, so the failure stands.")
        raise refusal

    async def _off_the_loop(self, fn: Callable[[Any], Any], argument: Any) -> Any:
        return await anyio.to_thread.run_sync(fn, argument, limiter=self._threads)

    async def _ask(self, routes: Sequence[Route]) -> Answer:
        job = self._job
        first, *others = [self._fitted(route) for route in routes]
        self._target, self._overflow = (first.provider, first.model), None
        demand = [{"role": "system", "content": _MUST_CALL}] if job.must_call else []
        agent = self._team.spawn(
            first,
            fallbacks=others,
            history=[*job.messages, *demand],
            tools=job.tools,
            limits=_LIMITS,
        )
        try:
            agent.subscribe(lambda event: self._hear(agent, event), ToolCalled, ApiError)
            return await self._insist(agent)
        finally:
            with anyio.CancelScope(shield=True):
                await agent.close()

    def _fitted(self, route: Route) -> Route:
        forcing = _FORCING.get(route.provider, {}) if self._job.must_call else {}
        return Route.of(route, params={**self._job.params, **forcing, **_NO_COMPACTION})

    def _hear(self, agent: Agent, event: ToolCalled | ApiError) -> None:
        """Runs inside the turn, and so ends it before it can make another request."""
        if isinstance(event, ToolCalled):
            last = next((m for m in reversed(agent.history) if m.role == "assistant"), None)
            # An agent program also reports its own tools' calls, which are not in the history.
            if last is not None and any(call.id == event.call_id for call in last.calls):
                self._calling = last
                agent.cancel()
        elif event.kind == "context_length":
            self._overflow = ProviderError("context_length", event.message, status=event.status)
            agent.cancel()  # so that no summary is asked for

    async def _insist(self, agent: Agent) -> Answer:
        prompt = None
        for _ in range(1 + _CORRECTIONS):
            reply = await self._turn(agent, prompt)
            problem = await self._problem(reply)
            if problem is None:
                return self._answer(agent, reply)
            prompt = f"That answer is invalid: {problem}. Answer again."
        if self._job.must_call:
            message = "The model called no tool, though told to: use another model, or auto."
            raise Refusal(502, "TOOL_CHOICE_UNMET", message)
        message = f"The answer is still invalid ({problem}): simplify the schema, or switch model."
        raise Refusal(502, "INVALID_OUTPUT", message)

    async def _problem(self, reply: Reply[Any]) -> str | None:
        if self._calling is not None:
            return None
        if self._job.must_call:
            return None if reply.stop_reason in ("max_tokens", "refusal") else "it calls no tool"
        problem: str | None = None
        if self._check is not None:
            problem = await self._off_the_loop(self._check.problem, reply.output)
        return problem

    async def _turn(self, agent: Agent, prompt: str | None) -> Reply[Any]:
        try:
            async with agent.stream(prompt, output=self._check and self._check.output) as turn:
                async for event in turn:
                    await self._pass_on(event)
            reply = turn.reply
        except OutputError as error:
            if error.code != "output.cancelled" or error.reply is None:
                raise
            reply = error.reply
        if reply.stop_reason == "cancelled" and self._calling is None:
            raise self._overflow or stopped()
        return reply

    async def _pass_on(self, event: object) -> None:
        if isinstance(event, TextDelta) and self._show is not None:
            self._shown = True
            await self._show(*self._target, event.text)
        elif isinstance(event, ApiRequest):
            self._target = (event.provider, event.model)
        elif isinstance(event, TextWithdrawn) and self._shown:
            raise ProviderError("connection", "The answer broke off.")

    def _answer(self, agent: Agent, reply: Reply[Any]) -> Answer:
        calling = self._calling
        text = reply.text
        if calling is None and self._check is not None:
            # The model's own text may be fenced, or wrapped in an object.
            text = msgspec.json.encode(reply.output).decode()
        return Answer(
            provider=reply.provider,
            model=reply.model,
            text=text,
            output=reply.output,
            calls=calling.calls[: 1 if self._job.single_call else None] if calling else (),
            stop=calling.stop if calling else reply.stop_reason,
            usage=agent.usage,
        )
