"""The system prompt: assembled at first use, then kept byte for byte so that caches stay warm."""

from functools import partial
from inspect import signature

from retinue_providers.jsontext import mend

from ..actor import Actor
from ..callables import call_unblocking
from ..errors import StateError
from ..store.records import Instructed


async def system_prompt(actor: Actor) -> str:
    instructions = actor.behaviour.instructions
    if isinstance(instructions, str):
        return instructions
    if actor.system is None:
        takes_agent = any(p.default is p.empty for p in signature(instructions).parameters.values())
        ask = partial(instructions, actor.agent) if takes_agent else instructions
        text = await call_unblocking(ask, actor.commons.threads)
        if not isinstance(text, str):
            raise StateError("instructions.invalid", "The instructions function must return text.")
        actor.system = mend(text)
        actor.journal.write(Instructed(actor.system))
    return actor.system
