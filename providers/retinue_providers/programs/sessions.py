"""Which of a program's own conversations may be continued, and by whom.

A session belongs to one agent. It is taken out for each run and put back only after a clean one,
so whatever is kept here holds exactly the history that its checksum describes.
"""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from pathlib import Path

import anyio
import anyio.to_thread

from ..jsontext import encode
from ..messages import Message
from ..usage import NO_USAGE
from .transcript import entries

_MOST_KEPT = 512  # nobody tells a provider that an agent has closed


class Session:
    def __init__(self, settings: bytes) -> None:
        self.settings = settings
        self.id: str | None = None
        self.totals = NO_USAGE
        self.length = 0
        self._checksum = b""
        self.folder = Path(tempfile.mkdtemp(prefix="retinue-"))
        self.home, self.empty_folder = self.folder / "home", self.folder / "work"
        self.home.mkdir()
        self.empty_folder.mkdir()

    def holds(self, messages: Sequence[Message]) -> None:
        self.length, self._checksum = len(messages), _checksum(messages)

    def leads_to(self, messages: Sequence[Message], settings: bytes) -> bool:
        """Whether the user alone has added to the conversation since."""
        return (
            settings == self.settings
            and all(message.role == "user" for message in messages[self.length :])
            and _checksum(messages[: self.length]) == self._checksum
            and self.empty_folder.is_dir()
        )

    async def discard(self) -> None:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(shutil.rmtree, self.folder, True)


class Sessions:
    def __init__(self) -> None:
        self._kept: dict[str, Session] = {}

    async def take(self, owner: str, messages: Sequence[Message], settings: bytes) -> Session:
        """The owner's session if it fits, or else a new one."""
        if (session := self._kept.pop(owner, None)) is not None:
            if session.leads_to(messages, settings):
                return session
            await session.discard()
        return Session(settings)

    async def keep(self, owner: str, session: Session) -> None:
        displaced = self._kept.pop(owner, None)
        self._kept[owner] = session
        if len(self._kept) > _MOST_KEPT:
            displaced = self._kept.pop(next(iter(self._kept)))
        if displaced is not None:
            await displaced.discard()

    async def aclose(self) -> None:
        while self._kept:
            await self._kept.popitem()[1].discard()


def _checksum(messages: Iterable[Message]) -> bytes:
    digest = blake2b()
    for message in messages:
        digest.update(encode((message.origin, list(entries(message)))))
    return digest.digest()
