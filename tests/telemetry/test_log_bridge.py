import json
import logging

import pytest

from retinue import ProviderError
from retinue_telemetry import LogBridge
from support.vendors import Fail


async def test_events_become_records_at_fitting_levels(team, server, spawn, caplog):
    caplog.set_level(logging.DEBUG, "retinue.events")
    server.script(Fail(429), "fine", Fail(401))
    with LogBridge(team):
        agent = spawn("openai-chat:m", name="100%s")
        await agent.ask("hi")
        with pytest.raises(ProviderError):
            await agent.ask("hi")
    assert [(record.levelname, record.retinue["type"]) for record in caplog.records] == [
        ("INFO", "AgentSpawned"),
        ("INFO", "TurnStarted"),
        ("DEBUG", "ApiRequest"),
        ("WARNING", "ApiError"),
        ("WARNING", "Retrying"),
        ("DEBUG", "ApiRequest"),
        ("DEBUG", "ApiResponse"),
        ("INFO", "TurnFinished"),
        ("INFO", "TurnStarted"),
        ("DEBUG", "ApiRequest"),
        ("WARNING", "ApiError"),
        ("ERROR", "TurnFinished"),
    ]
    assert caplog.messages[3] == "[100%s] openai-chat:m failed (rate_limit, HTTP 429)"
    assert json.loads(json.dumps(caplog.records[6].retinue))["usage"]["input_tokens"] == 10


async def test_a_prompt_cannot_forge_a_line(team, caplog):
    caplog.set_level(logging.INFO, "audit")
    with LogBridge(team, "audit", content=True):
        await team.spawn("mock", name="a").ask("x\r\nERROR forged\x1b[2J")
    assert caplog.messages[1] == "[a] turn started: x ERROR forged␛[2J"
