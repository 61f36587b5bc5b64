import json
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import anyio
import psutil
import pytest


async def _until(condition, seconds=30):
    with anyio.fail_after(seconds):
        while not condition():
            await anyio.sleep(0.01)


class Fake:
    """An executable that follows one plan for each start: see fake_program.py."""

    def __init__(self, folder, team):
        self._folder, self._team, self._planned = folder, team, 0
        script = Path(__file__).with_name("fake_program.py")
        command = shlex.join([sys.executable, "-I", "-S", str(script), str(folder)])
        self.path = folder / "claude"
        self.path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        self.path.chmod(0o755)

    def plan(self, *plans):
        for plan in plans:
            (self._folder / f"plan-{self._planned}.py").write_text(plan)
            self._planned += 1

    def spawn(self, target="claude-code", params=(), team=None, **options):
        params = {"path": str(self.path), **dict(params)}
        return (team or self._team).spawn(target, params=params, **options)

    @property
    def runs(self):
        paths = sorted(self._folder.glob("run-*.json"))
        return [SimpleNamespace(**json.loads(path.read_text())) for path in paths]

    @property
    def living(self):
        found = []
        for path in self._folder.glob("pid-*"):
            with suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(int(path.name[4:]))).status() != "zombie":
                    found.append(process)
        return found


@pytest.fixture
def until():
    return _until


@pytest.fixture
async def fake(tmp_path, team):
    (folder := tmp_path / "fake").mkdir()
    yield (fake := Fake(folder, team))
    await _until(lambda: not fake.living, 5)
