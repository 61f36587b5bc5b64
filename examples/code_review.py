"""A code review fanned out to subagents: python examples/code_review.py [PATH ...]

Each file is read by two reviewers, one for bugs and one for security, and a lead writes up what
they found. One token budget covers them all. The files are sent to the first vendor that has a
key in the environment; with none, the mock provider stands in.
"""

import argparse
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import anyio

from retinue import Agent, Limits, Retinue, RetinueError, Subagent

KEYS = {
    "ANTHROPIC_API_KEY": "anthropic",
    "OPENAI_API_KEY": "openai",
    "GEMINI_API_KEY": "gemini",
    "GOOGLE_API_KEY": "gemini",
}


@dataclass
class Finding:
    line: int
    severity: Literal["high", "medium", "low"]
    problem: str


@dataclass
class Review:
    findings: list[Finding]


REVIEWERS = [
    Subagent(
        name,
        f"Reviews one file for {focus}.",
        instructions=f"Review the file for {focus}. Report only what you can point to by line.",
        model="sonnet",  # this tier of whichever provider the lead is on
        output=Review,
    )
    for name, focus in (("bugs", "logic errors"), ("security", "security flaws"))
]


def numbered(path: Path) -> str:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    return "\n".join([f"File: {path}", *(f"{n}: {line}" for n, line in enumerate(lines, 1))])


def printable(text: str) -> str:
    """A model's text must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


async def fan_out(lead: Agent, files: list[Path]) -> tuple[list[str], list[str]]:
    """The findings and the failures. One review that fails does not stop the others."""
    prompts, findings, failures = [numbered(path) for path in files], [], []

    async def review(reviewer: Subagent) -> None:
        for path, reply in zip(
            files, await lead.map(prompts, reviewer, concurrency=4), strict=True
        ):
            if isinstance(reply, Exception):
                failures.append(f"{path}: not reviewed for {reviewer.name}: {reply}")
                continue
            for found in reply.output.findings:
                label = f"{reviewer.name}, {found.severity}"
                findings.append(
                    (path, found.line, f"{path}:{found.line}: [{label}] {found.problem}")
                )

    async with anyio.create_task_group() as group:
        for reviewer in REVIEWERS:
            group.start_soon(review, reviewer)
    return [text for *_, text in sorted(findings)], sorted(failures)


async def main(files: list[Path], target: str, tokens: int) -> int:
    async with Retinue() as team:
        lead = team.spawn(
            target,
            name="lead",
            instructions="Write a short verdict on a code review: worst first, with no repeats.",
            limits=Limits(tokens=tokens),
        )
        findings, failures = await fan_out(lead, files)
        reviews = len(files) * len(REVIEWERS)
        tally = f"{reviews - len(failures)} of {reviews} reviews done, {len(findings)} findings."
        report = "\n".join([*findings, *failures, tally])
        print(printable(report), end="\n\n")
        if len(failures) < reviews:
            async with lead.stream(report) as turn:
                async for text in turn.text():
                    print(printable(text), end="", flush=True)
        usage = lead.tree_usage
        print(f"\n\n{usage.requests} requests, {usage.total_tokens} tokens.")
        return 1 if failures else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="files, or folders of Python files")
    parser.add_argument("--model", help='"provider" or "provider:model" for the lead')
    parser.add_argument("--tokens", type=int, default=200_000, help="the budget of the whole tree")
    options = parser.parse_args()
    paths = options.paths or [Path(__file__)]
    files = [f for path in paths for f in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    if not files:
        parser.error("there is no Python file in that folder")
    vendor = next((name for variable, name in KEYS.items() if os.environ.get(variable)), None)
    if target := options.model or vendor:
        print(f"Reviewing with {target}.")
    else:
        print("No vendor key is set, so the mock provider stands in: this is not a real review.")
    try:
        sys.exit(anyio.run(main, files, target or "mock", options.tokens))
    except (RetinueError, OSError) as error:
        sys.exit(printable(f"Stopped: {error}"))
