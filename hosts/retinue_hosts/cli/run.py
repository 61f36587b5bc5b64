"""`retinue run`: one prompt, one answer."""

import argparse
import json

import anyio
import msgspec

from retinue import Retinue

from .approvals import Approvals, ask_on_terminal
from .failures import say
from .interrupts import Interrupts
from .outfit import LEAD, Outfit
from .piped import prompt_of
from .plain_output import AnswerPrinter, ending_of, telemetry
from .routing import choose_routes
from .settings import settings_of


def run(arguments: argparse.Namespace) -> int:
    return _Run(arguments).finish()


class _Run:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._settings = settings = settings_of(arguments)
        self._route, others = choose_routes(settings)
        self._fallbacks = others if settings.fallback is None else settings.fallback
        self._outfit = Outfit(settings)
        self._prompt = prompt_of(arguments.prompt)

    def finish(self) -> int:
        if self._settings.model is None and self._route.provider == "local":
            say("No vendor key is set, so a small local model answers. See `retinue providers`.")
        return anyio.run(self._until_interrupted)

    async def _until_interrupted(self) -> int:
        arguments, settings = self._arguments, self._settings
        with Interrupts() as interrupts:
            async with Retinue() as team:
                printer = None if arguments.json else AnswerPrinter(team)
                with telemetry(team, settings, not arguments.quiet), interrupts.scope():
                    return await self._answer(team, printer)
        return interrupts.exit_code

    async def _answer(self, team: Retinue, printer: AnswerPrinter | None) -> int:
        outfit = self._outfit
        lead = team.spawn(
            self._route,
            name=LEAD,
            fallbacks=self._fallbacks,
            instructions=self._settings.instructions,
            tools=outfit.tools([self._route, *self._fallbacks]),
            subagents=outfit.subagents,
            limits=outfit.limits(),
            approver=Approvals(ask_on_terminal, self._arguments.yes).decide,
        )
        try:
            reply = await lead.ask(self._prompt)
        finally:
            with anyio.CancelScope(shield=True):
                await lead.close()  # while the log is open, so that it has every ending
        if printer is None:
            fields = msgspec.to_builtins(reply) | {"usage": msgspec.to_builtins(lead.tree_usage)}
            del fields["output"]
            print(json.dumps(fields))
        else:
            printer.check()
        code, message = ending_of(reply)
        if message:
            say(message)
        return code
