import pytest

from retinue import Image, StateError
from retinue.context import Complexity, PlanReminder, estimate_complexity
from retinue.testing import Call, Script

BIG = "Add a flag to cli.py, update the docs, then run the tests and commit."


@pytest.mark.parametrize(
    ("prompt", "steps", "files", "questions"),
    [
        ("", 0, 0, 0),
        ("Thanks, that works on Node.js 3.11, e.g. at example.com.", 0, 0, 0),
        (BIG, 4, 1, 0),
        ("Could you please fix src/a.py and test it?", 2, 1, 0),
        ("Why is it slow?? Which is better, list or set?", 0, 0, 2),
        ("To do:\r\n1. Parser\r\n2) Fix the lexer\r\n- Is it fast?", 2, 0, 1),
        ("First, read a.py. Next, edit ./a.py. Finally, I need you to deploy.", 3, 1, 0),
        (r"Compare `src\a.py`, src/a.py, b.tsx and the Makefile.", 1, 3, 0),
        ("Explain:\n```\n- add a.py\nx ? y : z?\n```\n> Fix b.py?", 1, 0, 0),
        ("Open https://example.com/a.html?q=1 and `x = y?`", 1, 0, 0),
        ("为什么\uff1f怎么办\uff1f", 0, 0, 2),
        (["Describe this.", Image(b"\x89PNG....")], 1, 1, 0),
    ],
)
def test_a_prompts_parts_are_counted(prompt, steps, files, questions):
    assert estimate_complexity(prompt) == Complexity(steps, files, questions)


def test_what_is_no_prompt_is_refused():
    with pytest.raises(StateError, match="A prompt is a string"):
        estimate_complexity(None)


async def test_the_reminder_comes_once_for_each_prompt_with_many_parts():
    def look() -> str:
        return "seen"

    async with Script("Hi.", Call("look"), then="Done.").team() as team:
        agent = team.spawn("mock", tools=[look], context=[PlanReminder()])
        for prompt in ("Hello?", BIG, "Thanks.", BIG):
            await agent.ask(prompt)
        history = agent.history
        assert [history[i - 1].text for i, m in enumerate(history) if m.note == "plan"] == [BIG] * 2
        await agent.rewind()
        await agent.ask(BIG)
        assert agent.history[-2].note == "plan"


async def test_a_failed_turn_that_proceeds_is_not_reminded_twice():
    async with Script(OSError(), "Done.").team() as team:
        agent = team.spawn("mock", context=[PlanReminder(threshold=1, text="Plan!")])
        with pytest.raises(OSError):
            await agent.ask("Fix it.")
        await agent.proceed()
        assert [message.text for message in agent.history] == ["Fix it.", "Plan!", "Done."]
