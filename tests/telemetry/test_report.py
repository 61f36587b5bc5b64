import hashlib
import json
from base64 import b64encode
from html.parser import HTMLParser

import pytest

from retinue import Route, StateError, Subagent
from retinue.events import ToolCalled, ToolReturned
from retinue_telemetry import render_report
from support.vendors import Call, Fail, Say

HOSTILE = "</script><!--<script><img src=x onerror=alert(1)> $data ${x} &amp; \u2028\"'"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.code = [], []
        self.feed(html)
        self.run = json.loads(self.code[1])
        self.lanes = {lane["name"]: lane for lane in self.run["lanes"]}

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem in ("script", "style"):
            self.code.append(data)


def bars(lane):
    return [(item["kind"], item["label"], item["status"]) for item in lane["items"]]


async def test_each_agent_has_a_lane_with_its_bars_and_its_subtrees_cost(server, spawn, events):
    spare = Route.of("anthropic:spare", base_url=server.url("anthropic"), api_key="test-key")
    task = Call("task", {"subagent": "scout", "prompt": "look"})
    server.script(task, Fail(429), Fail(503), Say(["fo", "und"]), "done", "alone")
    scout = Subagent("scout", "Looks.", model="openai-chat:small")
    lead = spawn("openai-chat:big", name="lead", fallbacks=[spare], subagents=[scout])
    other = spawn("gemini:unpriced", name="other")
    await lead.ask("go")
    await other.ask("go")
    lead.update(model="bigger")

    page = Page(render_report(iter(events)))
    assert [(name, lane["parent"]) for name, lane in page.lanes.items()] == [
        ("lead", None),
        ("scout", 0),
        ("other", None),
    ]
    assert bars(page.lanes["lead"]) == [
        ("turn", "Turn", "ok"),
        ("request", "big", "ok"),
        ("tool", "task: scout", "ok"),
        ("request", "big", "ok"),
        ("state", "State version 2", "ok"),
    ]
    assert bars(page.lanes["scout"])[1:] == [
        ("request", "small", "error"),
        ("retry", "Retry small", "ok"),
        ("request", "small", "error"),
        ("fallback", "Fallback to spare", "ok"),
        ("request", "spare", "ok"),
    ]
    call, answer = page.lanes["lead"]["items"][2], page.lanes["scout"]["items"][-1]
    assert call["start"] <= answer["start"] < answer["end"] <= call["end"]
    assert answer["texts"] == {"Text": "found"}
    assert page.lanes["lead"]["own"]["cost"] == pytest.approx(lead.usage.cost)
    assert page.lanes["lead"]["tree"]["cost"] == pytest.approx(lead.tree_usage.cost)
    assert page.run["total"] == dict(requests=6, input=40, output=20, unpriced=1, cost=0.045)


async def test_a_log_that_starts_or_ends_within_a_call_still_shows_it(server, spawn, events):
    server.script(Call("missing"), "done")
    await spawn("openai-chat:m").ask("go")
    kinds = [type(event) for event in events]
    [crashed] = Page(render_report(events[: kinds.index(ToolCalled) + 1])).lanes.values()
    [late] = Page(render_report(events[kinds.index(ToolReturned) :])).lanes.values()
    assert [status for *_, status in bars(crashed)] == ["unfinished", "ok", "unfinished"]
    assert bars(late)[0] == ("tool", "missing", "error")
    assert late["items"][0]["facts"]["Start"] == "before the log began"


async def test_hostile_text_stays_data(server, spawn, events):
    server.script(Say(HOSTILE, calls=[Call("missing", {HOSTILE: HOSTILE})]), HOSTILE)
    await spawn(name=HOSTILE, metadata={HOSTILE: HOSTILE}).ask(HOSTILE)
    page, empty = Page(html := render_report(events)), Page(render_report([]))
    assert page.tags == empty.tags
    assert "<" not in page.code[1]
    assert page.lanes[HOSTILE]["items"][0]["texts"] == {"Prompt": HOSTILE, "Answer": HOSTILE}
    assert not [sink for sink in ("innerHTML", "outerHTML", "AdjacentHTML") if sink in html]


def test_the_page_loads_nothing_and_may_run_only_its_own_script():
    page = Page(render_report([]))
    [policy] = [found["content"] for _, found in page.tags if "http-equiv" in found]
    style, _, script = (b64encode(hashlib.sha256(c.encode()).digest()).decode() for c in page.code)
    assert policy.startswith("default-src 'none'")
    assert policy.endswith(f"style-src 'sha256-{style}'; script-src 'sha256-{script}'")
    assert not [found for _, found in page.tags if found.keys() & {"src", "href"}]


def test_a_path_in_place_of_events_is_a_clear_error():
    with pytest.raises(StateError, match="read_log"):
        render_report("run.jsonl")
