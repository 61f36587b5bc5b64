"""asyncio's own `task.cancel()`, which anyio's shields do not stop."""

import asyncio
import os
import tempfile
import time

import pytest

from retinue.events import TextDelta


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def cancel_until_done(task):
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()


@pytest.fixture
def temporary(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield folder


async def test_cancelling_at_any_step_of_the_start_leaves_nothing(fake, temporary, until):
    await fake.spawn().ask("Load the provider")
    kept = os.listdir(temporary)
    folder = fake.path.parent
    fake.path.write_text(f"#!/bin/sh\nsleep 20 &\n: > {folder}/pid-$!\nwait\n")
    for steps in range(24):
        task = asyncio.create_task(fake.spawn().ask("Hello"))
        for _ in range(steps):
            await asyncio.sleep(0)
        time.sleep(0.02)  # a busy loop, while the program gets ahead
        await cancel_until_done(task)
        await until(lambda: not fake.living, 5)
        assert os.listdir(temporary) == kept
    assert len(list(folder.glob("pid-*"))) > 1


async def test_more_cancels_do_not_cut_the_clean_up_short(fake, temporary, events, until, tmp_path):
    fake.plan(
        "import signal\n"
        f"def save(*_): time.sleep(0.1); Path({str(tmp_path)!r}, 'saved').touch(); sys.exit()\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN); start_child()\n"
        "signal.signal(signal.SIGTERM, save); delta('So far'); hang()"
    )
    task = asyncio.create_task(fake.spawn().ask("Hello"))
    await until(lambda: any(isinstance(event, TextDelta) for event in events))

    await cancel_until_done(task)

    assert (tmp_path / "saved").exists() and not os.listdir(temporary)
    await until(lambda: not fake.living, 5)
