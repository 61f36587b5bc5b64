"""The tools, subagents and limits that the settings give the lead agent."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import retinue
from retinue import Limits, Route, Subagent

from ..file_tools import read_tools, shell_tool, write_tools
from .exits import UsageError
from .settings import Settings
from .trust import check_subagents, provider_of

LEAD = "lead"


class Outfit:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        folder = Path.cwd()
        self._readers = [] if settings.tools is False else read_tools(folder)
        self._asked_for: list[Any] = []
        if settings.allow_write:
            self._asked_for += write_tools(folder)
        if settings.allow_shell:
            self._asked_for.append(shell_tool(folder, hidden=[settings.api_key_env or ""]))
        if settings.mcp is not None:
            from retinue.mcp import load_mcp_servers

            self._asked_for += load_mcp_servers(settings.mcp)
        self.subagents = self._subagents()

    def _subagents(self) -> list[Subagent]:
        if (folder := self._settings.agents) is None:
            return []
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder: --agents takes one with .md files in it.")
        subagents = list(retinue.load_subagents(folder, [*self._readers, *self._asked_for]))
        if not subagents:
            raise UsageError(f"{folder} defines no subagent: add a .md file, or drop --agents.")
        check_subagents(subagents, self._settings.origins["agents"])
        return subagents

    def tools(self, targets: Iterable[str | Route]) -> list[Any]:
        """The small local model answers worse when it is offered tools, so it must be asked for."""
        providers = [t.provider if isinstance(t, Route) else provider_of(t) for t in targets]
        unasked = "local" in providers and self._settings.tools is None
        return [*([] if unasked else self._readers), *self._asked_for]

    def limits(self) -> Limits:
        settings = self._settings
        return Limits(
            cost=settings.max_cost,
            steps=settings.max_steps or Limits().steps,
            seconds=settings.max_seconds,
        )
