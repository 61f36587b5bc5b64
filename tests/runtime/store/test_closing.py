import anyio
import pytest

from retinue import Approve, Retinue, Route, StateError, StoreError, Subagent, tool
from retinue.events import ApprovalRequested
from retinue.mcp import McpServer
from retinue.testing import Call, Script


async def never_answer(request):
    await anyio.sleep_forever()


async def test_leaving_the_team_suspends_a_subagent_that_waits_for_approval(tmp_path):
    refunds = []

    @tool(approval=True)
    def refund():
        refunds.append(1)

    clerks, store = [Subagent("clerk", "Refunds.", tools=[refund])], tmp_path / "agents.db"
    script = Script(
        Call("task", {"subagent": "clerk", "prompt": "Refund."}), Call("refund"), then="done"
    )
    async with anyio.create_task_group() as group, script.team(store=store) as team:
        asked = anyio.Event()
        team.subscribe(lambda event: asked.set(), ApprovalRequested)
        lead = team.spawn(
            "mock",
            runtime_id="lead",
            subagents=clerks,
            approver=never_answer,
        )
        group.start_soon(lead.ask, "Go.")
        await asked.wait()
    async with script.team(store=store) as team:
        with pytest.raises(StoreError, match="approver="):
            await team.restore("lead", subagents=clerks)
        lead = await team.restore("lead", subagents=clerks, approver=lambda request: Approve())
        assert lead.unfinished
        await lead.proceed()
        assert (refunds, lead.history[-2].text, lead.unfinished) == ([1], "done", False)


async def test_a_proceed_that_fails_early_keeps_the_pending_approval(tmp_path):
    @tool(approval=True)
    def refund():
        return "refunded"

    script, store = Script(Call("refund"), then="done"), tmp_path / "agents.db"
    async with anyio.create_task_group() as group, script.team(store=store) as team:
        asked = anyio.Event()
        team.subscribe(lambda event: asked.set(), ApprovalRequested)
        agent = team.spawn("mock", runtime_id="a", tools=[refund], approver=never_answer)
        group.start_soon(agent.ask, "Go.")
        await asked.wait()
    async with script.team(store=store) as team:
        down = McpServer("down", command=str(tmp_path / "absent"))
        agent = await team.restore("a", tools=[refund, down], approver=lambda request: Approve())
        with pytest.raises(StateError):
            await agent.proceed()
        agent.tools = [refund]
        await agent.proceed()
        assert agent.history[-2].text == "refunded"


async def test_a_child_with_a_short_key_of_its_own_never_gets_its_parents(tmp_path):
    async with Retinue(store=tmp_path / "agents.db") as team:
        lead = team.spawn("openai", runtime_id="lead", api_key="lead")
        lead.spawn()
        lead.spawn(api_key="own")
        await lead.close()
        with pytest.raises(StoreError, match="its own key"):
            await team.restore("lead", api_key="lead")
        lead = await team.restore(
            "lead", api_key="lead", routes=[Route.of("openai", api_key="own")]
        )
        assert [child.state.auth.key for child in lead.children] == ["lead", "own"]
