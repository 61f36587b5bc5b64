"""A lead agent has three subagents each read a file, and combines what they found.

    python examples/demo.py [DIR]

The program starts the subagents, so that even a small model can serve.
"""

import argparse
import os
import sys
from pathlib import Path

import anyio

from retinue import Agent, ProviderError, Retinue, RetinueError, StateError
from retinue_telemetry import Console, neutralise

REPOSITORY = Path(__file__).resolve().parents[1]
OWN_FILES = ("LICENSE", "docs/local.md", "docs/cli.md")
VENDORS = ("anthropic", "gemini", "openai")
EXCERPT = 500  # characters: the local model reads slowly, and follows short prompts best


def excerpt(file: Path) -> str:
    """The start of a text file, or nothing for any other kind."""
    try:
        if file.is_symlink() or not file.is_file():
            return ""
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(EXCERPT)
    except (OSError, UnicodeDecodeError):
        return ""
    if len(text) == EXCERPT:
        text = text[: max(text.rfind("\n\n"), text.rfind(". ") + 1, EXCERPT // 2)]
    return "" if "\0" in text else text.strip()


def choose_files(folder: Path) -> dict[str, str]:
    """Up to three excerpts by file name: prose first, and nothing hidden."""
    candidates = [folder / name for name in OWN_FILES] if folder == REPOSITORY else []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(f for f in folders if f[0] not in "._" and f != "node_modules")
        files = [Path(parent, name) for name in sorted(names) if name[0] != "."]
        candidates += sorted(files, key=lambda file: file.suffix not in (".md", ".rst", ".txt"))
        if len(candidates) > 200:
            break
    chosen: dict[str, str] = {}
    for file in candidates:
        if len(chosen) < 3 and (text := excerpt(file)) and "PRIVATE KEY" not in text:
            chosen[file.relative_to(folder).as_posix()] = text
    return chosen


def show(heading: str, text: str = "") -> None:
    print(neutralise(f"\n== {heading}\n{text}".rstrip()), flush=True)


def first_cause(error: BaseException) -> str:
    return first_cause(error.exceptions[0]) if isinstance(error, ExceptionGroup) else str(error)


async def start_lead(team: Retinue) -> Agent:
    """On the first vendor that has a key, or else on the local model."""
    keyed = {status.name for status in await team.providers() if status.has_key}
    target, *fallbacks = [name for name in VENDORS if name in keyed] or ["local"]
    params = {"max_tokens": 60 if target == "local" else 2000}
    lead = team.spawn(target, name="lead", fallbacks=fallbacks, params=params)
    show(f"The lead starts on {lead.state.provider}:{lead.state.model}")
    return lead


async def read_files(lead: Agent, files: dict[str, str]) -> dict[str, str]:
    findings = dict.fromkeys(files, "")

    async def read(name: str) -> None:
        reader = lead.spawn(name=f"reader of {name}")
        question = "What does the text above describe? Answer in one short sentence."
        findings[name] = (await reader.ask(f"{files[name]}\n\n{question}")).text.strip()

    async with anyio.create_task_group() as group:
        for name in files:
            group.start_soon(read, name)
    return findings


async def gather_notes(lead: Agent, files: dict[str, str]) -> str:
    try:
        findings = await read_files(lead, files)
    except* (ProviderError, StateError) as errors:
        if lead.state.provider != "local":
            raise
        cause = first_cause(errors)
        show("The local model cannot be used, so a mock answers. It is not a model.", cause)
        for reader in lead.children:
            await reader.close()
        lead.update("mock")
        findings = await read_files(lead, files)
    return "\n".join(f"{name}: {finding}" for name, finding in findings.items())


async def demonstrate(files: dict[str, str]) -> None:
    async with Retinue() as team:
        with Console(team, file=sys.stdout, live=False):
            lead = await start_lead(team)

            show("Subagents read one file each, in parallel")
            notes = await gather_notes(lead, files)
            show("What they found", notes)

            reply = await lead.ask(
                f"Notes on the files of a project:\n\n{notes}\n\n"
                "Suggest a short title for this project."
            )
            show("The lead's title", reply.text)

            show("The lead gives itself room for a longer answer, and keeps its history")
            lead.update(params={"max_tokens": 3 * lead.state.params["max_tokens"]})
            reply = await lead.ask("Now summarise the notes in one paragraph, covering every file.")

        show(f"The answer, from {reply.provider}:{reply.model}", reply.text)
        usage = lead.tree_usage
        cost = f", ${usage.cost:.4f}" if usage.cost else ""
        show(
            f"In all: {len(team.agents)} agents, {usage.requests} requests, "
            f"{usage.input_tokens} tokens in, {usage.output_tokens} out{cost}"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description="Three subagents read, and a lead sums up.")
    parser.add_argument("folder", nargs="?", metavar="DIR", help="default: this repository")
    folder = Path(parser.parse_args().folder or REPOSITORY).expanduser().resolve()
    if not (files := choose_files(folder)):
        parser.error(f"{folder} is not a folder with text files in it")
    code = 0
    try:
        anyio.run(demonstrate, files)
    except* RetinueError as errors:
        print(f"The demo failed: {neutralise(first_cause(errors))}", file=sys.stderr)
        code = 1
    except* KeyboardInterrupt:
        code = 130
    return code


if __name__ == "__main__":
    sys.exit(main())
