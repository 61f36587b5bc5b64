"""`retinue chat`: a stored conversation, at a terminal or over a pipe."""

import argparse
import sys
from contextlib import suppress
from pathlib import Path

import anyio
from msgspec.structs import replace

from retinue import Agent, Retinue, RetinueError, StateError
from retinue.events import StateChanged
from retinue_telemetry import neutralise

from ..commands import Commands
from . import stored_chats
from .approvals import Approvals
from .exits import Exit
from .failures import explain
from .front import Front, PipedFront
from .interrupts import Interrupts
from .outfit import LEAD, Outfit
from .plain_output import ending_of, telemetry
from .routing import choose_routes
from .settings import Settings, settings_of
from .trust import CEILINGS


def run(arguments: argparse.Namespace) -> int:
    store = stored_chats.location(arguments.store)
    if arguments.list:
        return anyio.run(_list, store)
    return anyio.run(_chat, arguments, settings_of(arguments), store)


async def _list(store: Path) -> int:
    async with Retinue(store=store) as team:
        print(neutralise(await stored_chats.listing(team)))
    return Exit.OK


async def _chat(arguments: argparse.Namespace, settings: Settings, store: Path) -> int:
    outfit = Outfit(settings)
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    with Interrupts() as interrupts:
        async with Retinue(store=store) as team:
            front: Front
            if interactive:
                from .terminal import TerminalFront, terminal_restorer

                interrupts.before_abort = terminal_restorer()
                front = TerminalFront(team, arguments.quiet)
            else:
                front = PipedFront(team)
            activity = not (interactive or arguments.quiet)
            with telemetry(team, settings, activity), interrupts.scope():
                approvals = Approvals(front.ask_approval, arguments.yes)
                agent = await _open(team, arguments.resume, settings, outfit, approvals)
                try:
                    return await _Conversation(team, agent, outfit, front, interrupts).hold()
                finally:
                    with anyio.CancelScope(shield=True):
                        await _put_away(team, agent, front)
    return interrupts.exit_code


async def _open(
    team: Retinue, resume: str | None, settings: Settings, outfit: Outfit, approvals: Approvals
) -> Agent:
    if resume is None:
        # No automatic fallbacks: they would outlast a /provider that was meant to keep text local.
        route, _ = choose_routes(settings)
        return team.spawn(
            route,
            runtime_id=stored_chats.new_id(),
            name=LEAD,
            fallbacks=settings.fallback,
            instructions=settings.instructions,
            tools=outfit.tools([route, *(settings.fallback or ())]),
            subagents=outfit.subagents,
            limits=outfit.limits(),
            approver=approvals.decide,
        )
    agent = await stored_chats.resume(
        team,
        await stored_chats.find(team, resume),
        settings,
        tools=outfit.tools([]),
        subagents=outfit.subagents,
        approver=approvals.decide,
    )
    flagged = {name[4:]: getattr(settings, name) for name in CEILINGS if settings.flagged(name)}
    if flagged:
        agent.limits = replace(agent.limits, **flagged)
    return agent


async def _put_away(team: Retinue, agent: Agent, front: Front) -> None:
    """A chat in which nothing was said would only get in the way of --resume."""
    unused = not agent.history and not agent.tree_usage.requests
    await agent.close()
    if unused:
        await team.delete(agent.id)
    else:
        with suppress(OSError):  # the terminal may be gone
            front.part(agent)


class _Conversation:
    def __init__(
        self, team: Retinue, agent: Agent, outfit: Outfit, front: Front, interrupts: Interrupts
    ) -> None:
        self._team = team
        self._agent = agent
        self._outfit = outfit
        self._front = front
        self._interrupts = interrupts
        self._code: int = Exit.OK
        self._over = False

    async def hold(self) -> int:
        front, agent = self._front, self._agent
        providers = [status.name for status in await self._team.providers()]
        commands = Commands(agent, providers=providers, ask_secret=front.ask_secret)
        commands.add("retry", self._retry, "Carry on a turn that failed or was cancelled")
        commands.add("exit", self._exit, "Leave; so does Ctrl-D")
        commands.add("quit", self._exit, "The same")
        self._fit_tools()
        agent.subscribe(self._fit_tools, StateChanged)
        front.greet(agent, commands)
        if agent.unfinished:
            front.warn("The last turn did not finish: /retry carries it on.")
        self._interrupts.spare_outermost = front.is_interactive  # one Ctrl-C too many is no exit
        while not self._over and (line := await front.read()) is not None:
            if line := line.strip():
                with self._interrupts.scope() as scope:
                    await self._handle(commands, line)
                if scope.cancelled_caught:
                    if not front.is_interactive:
                        return self._interrupts.exit_code
                    front.warn("Cancelled. The conversation is kept.")
        return Exit.OK if front.is_interactive else self._code

    def _fit_tools(self, _: object = None) -> None:
        state = self._agent.state
        self._agent.tools = self._outfit.tools([state.provider, *state.fallbacks])

    async def _handle(self, commands: Commands, line: str) -> None:
        if not commands.is_command(line):
            await self._turn(line[1:] if line.startswith("//") else line)
            return
        with self._front.busy():
            result = await commands.dispatch(line)
        if isinstance(result.error, RetinueError):
            self._fail(*_explain(result.error))
        elif not result.ok:
            self._fail(Exit.USAGE, result.text)
        elif result.text:
            self._front.show(result.text)

    async def _turn(self, prompt: str | None) -> None:
        agent = self._agent
        try:
            with self._front.busy():
                reply = await (agent.proceed() if prompt is None else agent.ask(prompt))
        except RetinueError as error:
            self._fail(*_explain(error))
        else:
            self._fail(*ending_of(reply))

    def _fail(self, code: Exit, message: str) -> None:
        self._code = self._code or code
        if message:
            self._front.warn(message)

    async def _retry(self, _: str) -> str:
        await self._turn(None)
        return ""

    def _exit(self, _: str) -> str:
        self._over = True
        return ""


def _explain(error: RetinueError) -> tuple[Exit, str]:
    code, message = explain(error)
    if isinstance(error, StateError):
        message = message.replace("name a variable with --api-key-env", "enter one with /key")
    return code, message
