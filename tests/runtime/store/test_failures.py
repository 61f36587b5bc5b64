import anyio
import pytest

from retinue import StoreError
from retinue.testing import Call

LONG = "long " * 20_000


async def test_a_newer_format_is_refused_and_left_alone(place, fails):
    async with place.team() as team:
        await team.spawn("mock").ask("hi")
    place.set_version(2)
    before = place.rows()
    with fails("store.version", "upgrade retinue"):
        await place.team().__aenter__()
    assert place.rows() == before


async def test_another_programs_tables_are_refused_and_left_alone(place, fails):
    place.sql("CREATE TABLE retinue_agents (theirs TEXT)")
    place.sql("INSERT INTO retinue_agents VALUES ('precious')")
    with fails("store.foreign"):
        await place.team().__aenter__()
    assert place.sql("SELECT * FROM retinue_agents") == [("precious",)]


async def test_a_full_disk_stops_the_tool_and_loses_nothing(place, fails):
    runs = []

    async def pay(note: str) -> str:
        runs.append(note)
        return "paid"

    async with place.team(Call("pay", {"note": LONG})) as team:
        await team.spawn("mock", runtime_id="spare").close()
        agent = team.spawn("mock", tools=[pay])
        await team.flush()
        with place.full():
            with fails("store.full", "free some disk space"):
                await team.spawn("mock", history=[{"role": "user", "content": LONG}]).ask("hi")
            with fails("store.full"):
                await agent.ask("pay")
            assert place.script.requests == []
            await team.delete("spare")
        await agent.proceed()
        assert runs == [LONG]
        await agent.close()
        assert (await team.restore(agent.id, tools=[pay])).history == agent.history


async def test_a_tool_whose_start_cannot_be_saved_does_not_run(place, fails):
    runs, full = [], place.full()

    async def pay(note: str) -> None:
        runs.append(note)

    def fill_then_call(seen):
        full.__enter__()
        return Call("pay", {"note": LONG})

    async with place.team(fill_then_call) as team:
        agent = team.spawn("mock", tools=[pay])
        with fails("store.full"):
            await agent.ask("pay")
        full.__exit__(None, None, None)
    assert runs == []
    assert agent.history[-1].parts[0].outcome == "not_started"


async def test_a_lost_database_fails_every_waiter_and_is_used_again_when_it_returns(place, fails):
    async def ask(agent):
        with fails("store.unavailable") as caught:
            await agent.ask("while lost")
        assert "planted" not in repr(caught.value)

    async with place.team() as team:
        agents = [team.spawn("mock") for _ in range(5)]
        await agents[0].ask("before")
        with place.lost():
            async with anyio.create_task_group() as group:
                for agent in agents:
                    group.start_soon(ask, agent)
            with fails("store.unavailable"):
                await team.flush()
        await agents[0].proceed()
    async with place.team() as team:
        history = (await team.restore(agents[0].id)).history
    assert [message.text for message in history] == ["before", "ok", "while lost", "ok"]


async def test_leaving_a_team_with_unsaved_records_raises(place, fails):
    full = place.full()
    with fails("store.full"):
        async with place.team() as team:
            full.__enter__()
            team.spawn("mock", instructions=LONG)
    assert place.rows() == [[], []]


async def test_a_store_that_went_back_in_time_is_not_written_with_a_gap(place, fails):
    async with place.team() as team:
        agent = team.spawn("mock")
        await agent.ask("one")
        backup = place.rows()
        await agent.ask("two")
        place.go_back_to(backup)
        with fails("store.fenced", "rolled back"):
            await agent.ask("three")
        await agent.close()
        assert len((await team.restore(agent.id)).history) == 2


@pytest.mark.parametrize("damage", ["altered", "middle lost", "end lost"])
async def test_a_damaged_record_fails_its_agent_alone(place, fails, damage):
    async with place.team() as team:
        await team.spawn("mock", runtime_id="hurt").ask("pay 100")
        await team.spawn("mock", runtime_id="well").ask("hi")
        for agent in list(team.agents.values()):
            await agent.close()
        records = [row for row in place.rows()[1] if row[0] == "hurt"]
        where = "WHERE runtime_id = 'hurt' AND position = ?"
        if damage == "altered":
            data = records[1][2].replace(b"pay 100", b"pay 900")
            place.sql(f"UPDATE retinue_records SET data = ? {where}", data, 1)
        else:
            position = 1 if damage == "middle lost" else len(records) - 1
            place.sql(f"DELETE FROM retinue_records {where}", position)
        before = place.rows()
        for action in (team.restore, team.export):
            with fails("store.damaged", "backup"):
                await action("hurt")
        assert place.rows() == before
        assert len((await team.restore("well")).history) == 2
        await team.delete("hurt")
        with pytest.raises(StoreError, match="No stored agent"):
            await team.export("hurt")
