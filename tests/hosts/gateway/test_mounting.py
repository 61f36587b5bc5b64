import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from retinue import Retinue, Retry
from retinue.events import ApiResponse
from retinue_hosts.gateway import Gateway
from support.vendors import Say

HELLO = {"model": "gemini", "messages": [{"role": "user", "content": "Hello"}]}


async def chat(gateway, address="localhost", **body):
    """Calls the gateway in this process, mounted as an application would, with no lifespan."""
    transport = httpx2.ASGITransport(Starlette(routes=[Mount("/ai", gateway)]))
    async with httpx2.AsyncClient(transport=transport, base_url=f"http://{address}") as http:
        return await http.post("/ai/v1/chat/completions", json=HELLO | body)


async def test_a_mounted_gateway_uses_the_applications_team(team, events):
    response = await chat(Gateway(team), stream=True)
    assert '"content":"ok"' in response.text and response.text.endswith("data: [DONE]\n\n")
    assert [event.provider for event in events if isinstance(event, ApiResponse)] == ["gemini"]
    assert not team.agents


async def test_a_mounted_gateway_works_with_no_team(server):
    server.script("{}")
    response = await chat(Gateway(), response_format={"type": "json_object"})
    assert response.json()["choices"][0]["message"]["content"] == "{}"


async def test_a_team_that_is_not_open_is_reported():
    response = await chat(Gateway(Retinue()))
    assert (response.status_code, response.json()["error"]["code"]) == (503, "UNAVAILABLE")


@pytest.mark.parametrize(("hosted", "code"), [(False, "TOKEN_REQUIRED"), (True, "BYOK_REQUIRED")])
async def test_beyond_loopback_the_operators_keys_need_a_token(team, hosted, code):
    response = await chat(Gateway(team, hosted=hosted), address="192.0.2.1")
    assert response.json()["error"]["code"] == code


async def test_a_team_that_restarts_answers_never_streams_one_twice(server):
    server.script(Say(["Once ", "upon"], cut_after=1), "Once upon a time")
    async with Retinue(retry=Retry(restart=True, base_delay=0)) as team:
        streamed = (await chat(Gateway(team), stream=True)).text
    assert streamed.count("Once") == 1 and "PROVIDER_ERROR" in streamed
