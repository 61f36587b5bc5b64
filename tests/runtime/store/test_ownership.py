import asyncio
from contextlib import suppress

import anyio
import anyio.lowlevel
import pytest

from retinue import StoreError


async def test_a_second_team_is_refused_until_the_first_lets_go(place, fails):
    async with place.team() as first, place.team() as second:
        agent = first.spawn("mock")
        await agent.ask("hi")
        with fails("store.busy", "another team"):
            await second.restore(agent.id)
        assert len((await second.export(agent.id))["history"]) == 2
        await agent.close()
        await (await second.restore(agent.id)).ask("mine now")
        with fails("store.busy"):
            await first.restore(agent.id)


async def test_a_stale_owner_is_fenced_off(place, fails):
    async with place.team(then="stale answer") as stale:
        agent, bystander = stale.spawn("mock"), stale.spawn("mock")
        await stale.flush()
        place.drop_locks()
        async with place.team() as heir:
            await (await heir.restore(agent.id)).ask("from the heir")
            with fails("store.fenced"):
                await agent.ask("from the stale owner")
            await agent.close()
            with fails("store.busy"):  # closing the stale copy did not free the heir's
                await stale.restore(agent.id)
        await bystander.ask("still mine")
        history = (await stale.restore(agent.id)).history
    assert [message.text for message in history] == ["from the heir", "ok"]


async def test_a_taken_id_fails_that_agent_alone_and_leaves_nothing(place, fails):
    async with place.team() as team:
        await team.spawn("mock", runtime_id="a").ask("the original")
    before = place.rows()
    async with place.team() as team:
        twin = team.spawn("mock", runtime_id="a")
        early = twin.spawn().spawn()
        with fails("store.duplicate", "already stored"):
            await twin.ask("overwrite")
        for child in (early, twin.spawn()):
            with fails("store.duplicate"):
                await child.ask("hi")
        assert (place.rows(), place.script.requests) == (before, [])
        await team.spawn("mock").ask("unaffected")
        await twin.close()
        assert (await team.restore("a")).history[0].text == "the original"


async def test_a_parent_does_not_adopt_the_agent_that_has_its_childs_id(place, fails):
    async with place.team() as team:
        await team.spawn("mock", runtime_id="taken").close()
        lead = team.spawn("mock")
        lead.spawn(runtime_id="taken")
        with fails("store.duplicate"):  # no turn has said so
            await team.flush()
        await lead.ask("hi")
        await lead.close()
        assert (await team.restore(lead.id)).children == ()


async def test_an_id_too_long_to_store_fails_that_agent_alone(place, fails):
    async with place.team() as team:
        long, short = team.spawn("mock", runtime_id="é" * 2000), team.spawn("mock")
        with fails("store.id.invalid"):
            await long.ask("hi")
        assert [agent.runtime_id for agent in await team.stored()] == [short.id]


async def test_of_teams_that_race_to_make_a_store_and_an_id_one_wins(place):
    winners = []

    async def race(name):
        async with place.team() as team:
            try:
                await team.spawn("mock", runtime_id="prize").ask(name)
                winners.append(name)
            except StoreError as error:
                assert error.code == "store.duplicate"

    async with anyio.create_task_group() as group:
        for name in "abcd":
            group.start_soon(race, name)
    async with place.team() as team:
        assert [message.text for message in (await team.restore("prize")).history[::2]] == winners


async def test_a_cancelled_restore_or_flush_holds_and_loses_nothing(place):
    async with place.team() as team:
        agent = team.spawn("mock")
        with anyio.move_on_after(0):
            await team.flush()
        await agent.close()
        for steps in range(6):
            async with anyio.create_task_group() as group:
                group.start_soon(team.restore, agent.id)
                for _ in range(steps):
                    await anyio.lowlevel.checkpoint()
                group.cancel_scope.cancel()
            await (team.agents.get(agent.id) or await team.restore(agent.id)).close()
        assert (await team.restore(agent.id)).state == agent.state


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_natively_cancelled_waiter_does_not_disturb_the_others(place, anyio_backend):
    async with place.team() as team:
        team.spawn("mock", name="kept")
        cancelled, kept = asyncio.create_task(team.flush()), asyncio.create_task(team.flush())
        await asyncio.sleep(0)
        cancelled.cancel()
        with suppress(asyncio.CancelledError):
            await cancelled
        await kept
        assert "kept" in place.contents()


async def test_many_agents_share_their_commits(place):
    async with place.team() as team, anyio.create_task_group() as group:
        for number in range(150):
            group.start_soon(team.spawn("mock").ask, f"question {number}")
    # A commit stamps all its agents with one time.
    [(agents, commits)] = place.sql(
        "SELECT count(*), count(DISTINCT updated_at) FROM retinue_agents"
    )
    assert agents == 150
    assert commits < 30
