"""The peers, and an environment of its own for each, with pinned versions and compiled bytecode."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".cache" / "bench"


class Peer(NamedTuple):
    title: str
    module: str
    requirements: str


PEERS = {
    "pydantic-ai": Peer("pydantic-ai", "pydantic_ai", "pydantic-ai-slim[openai]==2.82.0"),
    "openai-agents": Peer("OpenAI Agents", "openai_agents", "openai-agents==0.28.0"),
    "langgraph": Peer(
        "LangGraph", "langgraph", "langgraph==1.3.6 langchain-openai==1.8.11 langchain-core==1.9.6"
    ),
    "agno": Peer("Agno", "agno", "agno==3.1.10"),
    "strands": Peer("Strands", "strands", "strands-agents[openai]==1.70.0"),
}
# What every peer spends much of its time in.
UNDERNEATH = "openai==3.76.1 httpx2==2.18.2 pydantic==2.14.4"
# Only in a second environment: some libraries import aiohttp whenever they find it.
AIOHTTP = "openai[aiohttp]==3.76.1 aiohttp==3.14.5"


def interpreter(name: str, *, aiohttp: bool = False) -> Path:
    """A peer's interpreter. Its environment is built unless it is there with the same pins."""
    folder = CACHE / (f"{name}-aiohttp" if aiohttp else name)
    python, stamp = folder / "bin" / "python", folder / "pins.txt"
    pins = f"{PEERS[name].requirements} {UNDERNEATH} {AIOHTTP if aiohttp else ''}".split()
    wanted = "\n".join([sys.version, *pins])
    if python.exists() and stamp.exists() and stamp.read_text() == wanted:
        return python
    print(f"Installing {folder.name}", file=sys.stderr)
    uv = Path(sys.executable).with_name("uv")
    steps: list[list[str | Path]]
    if uv.exists():
        steps = [
            [uv, "venv", "--quiet", "--clear", "--python", sys.executable, folder],
            [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *pins],
        ]
    else:
        steps = [
            [sys.executable, "-m", "venv", "--clear", folder],
            [python, "-m", "pip", "install", "--quiet", "--compile", *pins],
        ]
    for step in steps:
        if subprocess.run(step, check=False).returncode:
            raise SystemExit(f"Could not install {name}; leave it out with --contestants.")
    stamp.write_text(wanted)
    return python
