"""One run of a program, from its start to the end of its last process."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import anyio
import msgspec
from anyio.abc import ObjectReceiveStream, SocketListener

from ..draft import Draft
from ..errors import ProviderError
from ..jsontext import decode
from ..provider import Request
from .account import Account
from .bridge import Bridge, IncomingCall
from .environment import environment
from .failures import error_of
from .process import Running
from .program import Command, Job, Program
from .reports import Failed, Report
from .sessions import Session

SOCKET = "mcp"

_OBJECT = msgspec.json.Decoder(dict[str, Any])
_PARTING = 10  # seconds to save its session and exit, once it has answered
_CATCHING_UP = 1  # seconds for stdout to reach a call that has come through the socket

_Arrival = list[bytes] | IncomingCall | ProviderError | None


class Run:
    def __init__(self, program: Program, job: Job, session: Session, draft: Draft) -> None:
        self.account = Account(draft, job, session.totals)
        self.clean_exit = False
        self._program = program
        self._job = job
        self._session = session
        self._draft = draft
        self._calls: deque[IncomingCall] = deque()
        self._last_stray_line = b""

    async def perform(self, executable: str, request: Request, prompt: str) -> None:
        job, session = self._job, self._session
        command = self._program.command(job)
        env = environment(self._program, job, session.home) | command.environment
        async with AsyncExitStack() as stack:
            listener = await self._prepare(command)
            if listener is not None:
                stack.push_async_callback(anyio.aclose_forcefully, listener)
            cwd = job.options.cwd or str(session.empty_folder)
            running = await Running.start([executable, *command.arguments], env, cwd)
            stack.push_async_callback(self._read_epilogue, command.epilogue)
            stack.callback(self.account.abandon_tools)
            stack.push_async_callback(running.end)
            await self._attend(running, listener, request, prompt)

    async def _prepare(self, command: Command) -> SocketListener | None:
        try:
            for path, text in command.files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8", errors="replace")
            if self._job.tools:
                return await anyio.create_unix_listener(self._job.scratch / SOCKET, mode=0o600)
        except OSError as error:
            problem = f"Could not prepare {self._job.scratch} ({error}): set TMPDIR elsewhere."
            raise ProviderError("protocol", problem) from None
        return None

    async def _attend(
        self, running: Running, listener: SocketListener | None, request: Request, prompt: str
    ) -> None:
        failure = None
        sender, inbox = anyio.create_memory_object_stream[_Arrival]()
        with sender, inbox:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(running.feed, prompt)
                tasks.start_soon(running.drain_stderr)
                tasks.start_soon(running.send_lines, sender)
                tasks.start_soon(running.sweep_after_exit)
                if listener is not None:
                    tasks.start_soon(Bridge(request.tools, sender, tasks).serve, listener)
                try:
                    await self._follow(inbox)
                    await self._judge_exit(running)
                except Exception as error:  # the task group would wrap it
                    failure = error
                tasks.cancel_scope.cancel()
        if failure is not None:
            raise failure

    async def _follow(self, inbox: ObjectReceiveStream[_Arrival]) -> None:
        """Take in lines and calls until stdout ends."""
        account = self.account
        while True:
            with anyio.move_on_after(self._patience()) as waiting:
                arrival = await inbox.receive()
            if waiting.cancelled_caught:
                if account.finished:
                    return
                if not self._calls:
                    raise self._silence()
                await self._serve(self._calls.popleft())
            elif arrival is None:
                return
            elif isinstance(arrival, ProviderError):
                raise arrival
            elif isinstance(arrival, IncomingCall):
                self._calls.append(arrival)
            else:
                await self._take_lines(arrival)
            # A call waits for its line, so that the text before it is recorded before it.
            while self._calls and account.announced and not account.finished:
                await self._serve(self._calls.popleft())

    def _patience(self) -> float:
        if self.account.finished:
            return _PARTING
        if self._calls:
            return _CATCHING_UP
        return math.inf if self.account.running else self._job.link.idle_timeout

    def _silence(self) -> ProviderError:
        seconds = self._job.link.idle_timeout
        return ProviderError(
            "timeout", f"It was silent for {seconds:g} s: raise Retry(idle_timeout=) if it is slow."
        )

    async def _serve(self, call: IncomingCall) -> None:
        if not call.withdrawn:
            call.answer(await self.account.call_tool(call.name, call.arguments))

    async def _take_lines(self, lines: list[bytes]) -> None:
        for line in lines:
            await self._take(line, self._program.read)
            if self.account.failed:
                break
        await self._draft.publish()
        if self.account.failed:
            raise error_of(self.account.failed, self._program, self._job)

    async def _take(
        self, data: bytes, read: Callable[[Mapping[str, Any]], Iterator[Report]]
    ) -> None:
        try:
            document = decode(data, _OBJECT)
        except (ValueError, RecursionError):
            self._last_stray_line = data.strip() or self._last_stray_line
            return
        try:
            found = list(read(document))
            for report in found:  # the program's values have not been checked so far
                msgspec.convert(msgspec.structs.asdict(report), type(report))
        except (LookupError, TypeError, AttributeError, ValueError):
            problem = f"It wrote a {document.get('type')!r} line in an unknown form"
            raise ProviderError("protocol", f"{problem}: install a tested version.") from None
        for report in found:
            await self.account.note(report)

    async def _judge_exit(self, running: Running) -> None:
        status = await running.exit_status()
        self.clean_exit = status == 0
        if self.account.finished:
            return
        ending = "closed its output" if status is None else f"exited with code {status}"
        problem = f"{self._program.title} {ending} and gave no answer."
        if told := running.last_words:
            raise error_of(Failed(f"{problem} {told}"), self._program, self._job)
        # Quoted but not interpreted: it may be a piece of an answer.
        stray = self._last_stray_line.decode(errors="replace")
        raise ProviderError("protocol", f"{problem} It wrote {stray!r}." if stray else problem)

    async def _read_epilogue(self, path: Path | None) -> None:
        if path is not None:
            with suppress(OSError, ProviderError):
                await self._take(path.read_bytes(), self._program.read_epilogue)
