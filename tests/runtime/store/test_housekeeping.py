import json

from retinue import Retinue


async def test_agents_are_listed_newest_first_and_exported_as_json(place):
    async with place.team() as team:
        old = team.spawn("mock", name="old", session_id="s", instructions="Be brief.")
        child = old.spawn(name="child")
        await child.ask("hi")
        await old.ask("hello")
        await team.spawn("mock", name="new").ask("hi")
    async with place.team() as team:
        listed = await team.stored()
        exported = json.loads(json.dumps(await team.export(old.id)))
    assert [agent.name for agent in listed] == ["new", "old", "child"]
    assert (listed[2].parent_id, listed[2].session_id) == (old.id, "s")
    assert [message["parts"][0]["text"] for message in exported["history"]] == ["hello", "ok"]
    assert (exported["children"], exported["instructions"]) == ([child.id], "Be brief.")
    assert (exported["usage"]["requests"], exported["tree_usage"]["requests"]) == (1, 2)


async def test_delete_takes_the_whole_tree_and_nothing_that_is_in_use(place, fails):
    async with place.team() as team, place.team() as other:
        await team.spawn("mock", runtime_id="kept").close()
        before = place.rows()
        lead = team.spawn("mock", runtime_id="lead")
        child, gone = lead.spawn(), lead.spawn()
        await child.spawn().ask("hi")
        await gone.close()
        await team.delete(gone.id)
        for asker in (team, other):
            with fails("store.busy"):
                await asker.delete("lead")
        await lead.close()
        with fails("store.subagent"):
            await team.delete(child.id)
        await other.delete("lead")
        assert place.rows() == before
        for action in (team.delete, team.export, team.restore):
            with fails("store.unknown"):
                await action("lead")
        await team.spawn("mock", runtime_id="lead").ask("the id is free again")


async def test_a_team_without_a_store_says_so(fails):
    async with Retinue() as team:
        with fails("store.absent"):
            await team.restore("a")
