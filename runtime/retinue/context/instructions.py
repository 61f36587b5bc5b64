"""A system prompt made of instructions, facts about the machine, and a project's memory files."""

import os
import time
from collections.abc import Awaitable, Callable, Iterator
from inspect import isawaitable
from pathlib import Path

from ..callables import call_with_agent
from ..errors import StateError
from ..tasks import logger
from ..textfile import read_text
from ..tools.results import clip

_CODE = "instructions.invalid"
_MEMORY_FILE = "AGENTS.md"
_LONGEST_MEMORY = 40_000
_ROOT_MARKS = (".git", ".hg", ".jj")


class Instructions:
    """For `instructions=`. An agent assembles it before its first request, and then keeps it.

    Args:
        text: A string, or a function (sync or async) of nothing or of the agent.
        environment: Add the date, the platform and the working folder.
        memory: Add each AGENTS.md from the project's root down to `folder`.
        folder: The working folder. The default is the current one, as it is now.
    """

    def __init__(
        self,
        text: str | Callable[..., str | Awaitable[str]] | None = "",
        environment: bool = False,
        memory: bool = False,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        if not (isinstance(text, str | None) or callable(text)):
            raise StateError(_CODE, "Give the text of Instructions as a string or a function.")
        if not (isinstance(environment, bool) and isinstance(memory, bool)):
            raise StateError(_CODE, "Give environment and memory as True or False.")
        if not isinstance(folder, str | os.PathLike | None):
            raise StateError(_CODE, "Give folder as a path.")
        self._text = text or ""
        self._environment = environment
        self._memory = memory
        self._folder = Path(os.path.abspath(os.path.expanduser(folder or ".")))

    def __call__(self, *agent: object) -> str | Awaitable[str]:
        """The prompt, or an awaitable of it if `text` is async. The agent is only for `text`."""
        sections = list(self._sections())
        if isinstance(self._text, str):
            return _join(self._text, sections)
        text = call_with_agent(self._text, *agent)
        return _join_later(text, sections) if isawaitable(text) else _join(text, sections)

    def _sections(self) -> Iterator[str]:
        folder = self._folder
        if (self._memory or self._environment) and not folder.is_dir():
            raise StateError(_CODE, f"{folder} is not a folder: create it, then proceed().")
        if self._memory:
            yield from _memories(folder.resolve())
        if self._environment:  # last, as the date would otherwise spoil a cached prefix daily
            import platform

            system = platform.system().replace("Darwin", "macOS")
            yield (
                f"# Environment\nDate: {time.strftime('%Y-%m-%d')}\n"
                f"Platform: {system} {platform.machine()}\nWorking folder: {folder}"
            )


def _join(text: object, sections: list[str]) -> str:
    if not isinstance(text, str):
        raise StateError(_CODE, "The instructions function must return text.")
    return "\n\n".join(filter(None, [text, *sections]))


async def _join_later(text: Awaitable[str], sections: list[str]) -> str:
    return _join(await text, sections)


def _memories(folder: Path) -> Iterator[str]:
    """Outermost first. Outside a project, nothing above `folder` is read."""
    chain = [folder, *folder.parents]
    roots = (f for f in chain if any(os.path.exists(f / mark) for mark in _ROOT_MARKS))
    root = next(roots, folder)
    for holder in reversed(chain[: chain.index(root) + 1]):
        if not os.path.isfile(path := holder / _MEMORY_FILE):
            continue
        if not path.resolve().is_relative_to(root):
            # A cloned project could otherwise send any of the user's files to the model.
            logger.warning("%s links outside its project, and was left out.", path)
        elif text := read_text(path, _CODE).strip():
            name = path.relative_to(root).as_posix()
            yield f"# Project notes from {name}\n{clip(text, _LONGEST_MEMORY)}"
