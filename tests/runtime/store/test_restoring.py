import anyio
import anyio.to_thread
import pytest

from retinue import Approve, Deny, Image, Limits, Message, StateError, Subagent, tool
from retinue.messages import Text, ToolResult
from retinue.testing import Call
from support.waiting import until


def add(a: int, b: int) -> int:
    return a + b


def outcomes(agent):
    parts = [part for message in agent.history for part in message.parts]
    return [(part.name, part.outcome) for part in parts if isinstance(part, ToolResult)]


def texts(agent):
    return [message.text for message in agent.history]


async def crash(place, team, work, reached):
    """Run `work` until `reached` is set, and return the store's rows at that moment."""
    async with anyio.create_task_group() as group:
        group.start_soon(work)
        await reached.wait()
        await team.flush()
        rows = place.rows()
        group.cancel_scope.cancel()
    return rows


def hanging(reached):
    async def hang(*_):
        reached.set()
        await anyio.sleep_forever()

    return hang


async def test_an_agent_comes_back_with_its_state_history_usage_and_children(place):
    odd = "nul \0, quote ', newline \n, 日本語, half \ud83d"
    async with place.team(Call("add", {"a": 1, "b": 2}), odd) as team:
        lead = team.spawn(
            "anthropic",
            runtime_id="it's; %s ? 日",
            name="a\0b",
            instructions=lambda: "Be brief.",
            tools=[add],
            metadata={"tenant": ["acme"]},
            history=[{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}],
        )
        await lead.ask([odd, Image(b"\x89PNG\0\0\xff")])
        grandchild = lead.spawn(tools=[add]).spawn("gemini", instructions="Dig.")
        await grandchild.ask("dig")
        await lead.spawn().close()
        lead.update("openai", params={"temperature": 0.5}, fallbacks=["gemini"])
        lead.limits = Limits(tokens=9000)
        before = dict(team.agents)
    async with place.team() as team:
        restored = await team.restore(lead.id, tools=[add])
        assert team.agents.keys() == before.keys()
        for id, agent in team.agents.items():
            for name in ("state", "history", "usage", "tree_usage", "limits", "name", "metadata"):
                assert getattr(agent, name) == getattr(before[id], name)
        assert restored.tree_usage.requests == 3
        assert restored.children[0].children[0].id == grandchild.id
        await restored.ask("again")
        await team.agents[grandchild.id].ask("again")
    seen = [(request.system, request.tools) for request in place.script.requests]
    assert seen == [("Be brief.", ["add"]), ("Dig.", [])]


async def test_an_answer_is_on_disk_when_ask_returns_and_a_start_before_the_tool_runs(place):
    on_disk = []

    async def look() -> str:
        on_disk.append(place.contents())
        return "seen"

    async with place.team(Call("look"), "the answer") as team:
        await team.spawn("mock", tools=[look]).ask("go")
        assert "the answer" in place.contents()
    assert "CallStarted" in on_disk[0]


async def test_spawn_update_and_steer_are_queued_and_then_durable(place):
    async with place.team(lambda seen: str("first-model" in place.contents())) as team:
        agent = team.spawn("mock")
        agent.update(model="first-model")
        assert place.rows() == [[], []]
        assert (await agent.ask("is it saved?")).text == "True"
        agent.steer("before flush")
        await team.flush()
        assert "before flush" in place.contents()
        await anyio.to_thread.run_sync(lambda: agent.update(model="from-a-thread"))
        agent.steer("before close")
        await agent.close()
        assert "before close" in place.contents()
        again = await team.restore(agent.id)
        assert again.state.model == "from-a-thread"
        await again.proceed()
        assert texts(again)[2:] == ["before flush", "before close", "ok"]


async def test_records_are_only_ever_added(place):
    async with place.team() as team:
        agent = team.spawn("mock")
        for number in range(6):
            await agent.ask(f"question {number} " * 50)
        _, earlier = place.rows()
        await agent.rewind()
        await agent.compact()
        edited = agent.history
        assert edited[0].note == "summary"
        assert "question 5" not in str(edited)
        await agent.close()
        agent = await team.restore(agent.id)
        assert agent.history == edited
        await agent.clear()
        await agent.close()
        agent = await team.restore(agent.id)
        assert (agent.history, agent.usage.requests) == ((), 7)
    assert place.rows()[1][: len(earlier)] == earlier


async def test_only_an_idempotent_call_runs_again_after_a_crash(place):
    runs, reached = [], anyio.Event()

    def named(name, **options):
        async def run() -> str:
            runs.append(name)
            if name != "done" and not reached.is_set():
                await until(lambda: len(runs) == 3 and ("done", "ok") in outcomes(agent))
                reached.set()
                await anyio.sleep_forever()
            return name

        return tool(run, name=name, **options)

    tools = [named("done", idempotent=True), named("pay"), named("read", idempotent=True)]
    async with place.team([Call("done"), Call("pay"), Call("read")]) as team:
        agent = team.spawn("mock", tools=tools)
        rows = await crash(place, team, lambda: agent.ask("go"), reached)
    place.go_back_to(rows)
    async with place.team("finished") as team:
        agent = await team.restore(agent.id, tools=tools)
        assert (await agent.proceed()).text == "finished"
    assert sorted(runs) == ["done", "pay", "read", "read"]
    assert outcomes(agent) == [("done", "ok"), ("pay", "interrupted"), ("read", "ok")]
    assert "interrupted" in place.script.requests[0].messages[-1].text


@pytest.mark.parametrize(("verdict", "outcome"), [(Approve(), "ok"), (Deny(), "denied")])
async def test_a_pending_approval_is_asked_again(place, verdict, outcome):
    reached, asked, tools = anyio.Event(), [], [tool(add, approval=True)]
    async with place.team(Call("add", {"a": 1, "b": 2})) as team:
        agent = team.spawn("mock", tools=tools, approver=hanging(reached))
        rows = await crash(place, team, lambda: agent.ask("go"), reached)
    place.go_back_to(rows)

    async def approver(request):
        asked.append(request.arguments)
        return verdict

    async with place.team() as team:
        agent = await team.restore(agent.id, tools=tools, approver=approver)
        await agent.proceed()
    assert (asked, outcomes(agent)) == ([{"a": 1, "b": 2}], [("add", outcome)])


async def test_an_interrupted_task_resumes_its_child(place):
    reached, subagents = anyio.Event(), [Subagent("scout", "Looks.", tools=[add])]
    task = Call("task", {"subagent": "scout", "prompt": "sum"})
    async with place.team(task, Call("add", {"a": 1, "b": 2}), hanging(reached)) as team:
        lead = team.spawn("mock", subagents=subagents)
        rows = await crash(place, team, lambda: lead.ask("go"), reached)
    place.go_back_to(rows)
    async with place.team("three", "it is three") as team:
        lead = await team.restore(lead.id, subagents=subagents)
        [child] = lead.children
        assert (await lead.proceed()).text == "it is three"
        assert lead.children == ()
    assert texts(child) == ["sum", "", "3", "three"]
    assert texts(lead) == ["go", "", "three", "it is three"]


async def test_a_background_task_resumes_reports_once_and_can_be_followed_up(place):
    reached = anyio.Event()
    subagents = [Subagent("scout", "Looks.", instructions="scout")]

    def model(scout, *lead):
        steps = iter(lead)
        return lambda seen: scout(seen) if seen.system == "scout" else next(steps)

    task = Call("task", {"subagent": "scout", "prompt": "look", "background": True})
    async with place.team(then=model(hanging(reached), task, "started")) as team:
        lead = team.spawn("mock", subagents=subagents)
        await lead.ask("go")
        await reached.wait()
    wait = Call("task_wait", {"task_id": "scout-1"})
    async with place.team(then=model(lambda seen: "found it", wait, "good")) as team:
        await (await team.restore(lead.id, subagents=subagents)).ask("and?")
    more = Call("task_followup", {"task_id": "scout-1", "prompt": "where?"})
    recall = model(lambda seen: "|".join(m.text for m in seen.messages), more, "thanks")
    async with place.team(then=recall) as team:
        lead = await team.restore(lead.id, subagents=subagents)
        assert lead.children == ()
        await lead.ask("ask where")
    reports = [message.text for message in lead.history if message.note == "task"]
    assert reports == ["[Task scout-1 finished]\nfound it"]
    assert texts(lead)[-2] == "look|found it|where?"


async def test_a_refused_restore_names_its_cause_and_holds_nothing(place, fails):
    async with place.team() as team:
        lead = team.spawn("mock", runtime_id="lead")
        lead.spawn(runtime_id="child", tools=[add])
        with pytest.raises(StateError, match="is live"):
            await team.restore("lead")
    async with place.team() as team, place.team() as other:
        for unknown in ("nobody", "nul\0", "x" * 9000):
            with fails("store.unknown"):
                await team.restore(unknown)
        with fails("store.subagent", "restore 'lead'"):
            await team.restore("child")
        with fails("store.tool.missing", "'add'"):
            await team.restore("lead")
        assert not team.agents
        assert len((await other.restore("lead", tools=[add])).children) == 1


@pytest.mark.parametrize(("as_stored", "tools"), [(False, ["add", "new"]), (True, ["add"])])
async def test_an_agent_gains_the_tools_given_unless_restored_as_stored(place, as_stored, tools):
    async with place.team() as team:
        agent = team.spawn("mock", tools=[add])
        await agent.close()
        given = [add, tool(add, name="new")]
        await (await team.restore(agent.id, tools=given, as_stored=as_stored)).ask("hi")
    assert place.script.requests[0].tools == tools


async def test_tools_given_at_one_restore_are_the_stored_ones_at_the_next(place, fails):
    async with place.team() as team:
        await team.spawn("mock", runtime_id="ada").close()
        await (await team.restore("ada", tools=[add])).close()
        with fails("store.tool.missing", "'add'"):
            await team.restore("ada")
        await (await team.restore("ada", tools=[])).close()
        assert (await team.restore("ada", tools=[add], as_stored=True)).tools == ()


@pytest.mark.parametrize("text", ["old", ""])
@pytest.mark.parametrize("given", [None, "new", lambda: "new"])
async def test_a_functions_instructions_are_kept_until_the_history_is_cleared(sqlite, text, given):
    async with sqlite.team() as team:
        agent = team.spawn("mock", instructions=lambda: text)
        await agent.ask("hi")
        for _ in range(2):
            await agent.close()
            agent = await team.restore(agent.id, instructions=given)
            await agent.ask("hi")
            await agent.clear()
    assert [seen.system for seen in sqlite.script.requests] == [
        text,
        text,
        "new" if given else text,
    ]


async def test_a_child_whose_instructions_were_never_made_takes_those_given(place, fails):
    async with place.team() as team:
        lead = team.spawn("mock", instructions="Lead.")
        lead.spawn(name="scout", instructions=lambda: "lost")
        await lead.close()
        with fails("store.tool.missing", "scout .* instructions="):
            await team.restore(lead.id)
        lead = await team.restore(lead.id, instructions=lambda agent: f"Be {agent.name}.")
        await lead.ask("hi")
        await lead.children[0].ask("hi")
    assert [seen.system for seen in place.script.requests] == ["Lead.", "Be scout."]


async def test_restored_metadata_cannot_be_changed(sqlite):
    async with sqlite.team() as team:
        await team.spawn("mock", runtime_id="ada", metadata={"tenant": "acme"}).close()
        ada = await team.restore("ada")
        with pytest.raises(TypeError):
            ada.metadata["tenant"] = "other"


def cut_after(place, runtime_id, kind):
    """As if the process had died once that kind of record was stored."""
    _, rows = place.rows()
    [last] = [at for id, at, data in rows if id == runtime_id and kind.encode() in bytes(data)]
    place.sql("DELETE FROM retinue_records WHERE runtime_id = ? AND position > ?", runtime_id, last)
    place.sql("UPDATE retinue_agents SET length = ? WHERE runtime_id = ?", last + 1, runtime_id)


async def test_a_child_whose_answer_is_still_owed_cannot_be_deleted(place, fails):
    subagents = [Subagent("scout", "Looks.")]
    async with place.team(Call("task", {"subagent": "scout", "prompt": "look"}), "found") as team:
        await team.spawn("mock", runtime_id="lead", subagents=subagents).ask("go")
    cut_after(place, "lead", "ChildLeft")
    async with place.team() as team:
        [child] = [agent.runtime_id for agent in await team.stored() if agent.parent_id]
        with fails("store.subagent"):
            await team.delete(child)
        lead = await team.restore("lead", subagents=subagents)
        await lead.proceed()
        assert texts(lead)[-2:] == ["found", "ok"]
        await team.delete(child)


async def test_a_child_that_had_reported_and_was_closing_does_not_come_back(place):
    subagents, reached = [Subagent("scout", "Looks.", instructions="scout")], anyio.Event()
    steps = iter([Call("task", {"subagent": "scout", "prompt": "look", "background": True}), "ok"])

    async def model(seen):
        if seen.system != "scout":
            return next(steps)
        await reached.wait()
        return "found"

    async with place.team(then=model) as team:
        lead = team.spawn("mock", subagents=subagents)
        await lead.ask("go")
        [child] = lead.children
        reached.set()
        await until(lambda: not lead.children)
    cut_after(place, lead.id, "TaskEnded")
    async with place.team() as team:
        assert (await team.restore(lead.id, subagents=subagents)).children == ()
        await team.delete(child.id)


async def test_a_record_that_could_not_be_read_back_is_refused(place, fails):
    history = [Message("user", (Text("hi"),)), Message("assistant", (Text("ho"),), stop="odd")]
    async with place.team() as team:
        with fails("store.record.invalid", r"messages\[1\].stop"):
            await team.spawn("mock", history=history).ask("go")
        assert await team.stored() == []
