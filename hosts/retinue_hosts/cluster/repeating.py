"""Calls that are safe to make twice, and so carry on through a worker's death."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .errors import is_lost
from .link import Call, Link
from .subscriptions import RemoteSubscription

_TRIES = 3


async def repeating(begin: Callable[[], Call]) -> Call:
    for tries_left in reversed(range(_TRIES)):
        try:
            await (call := begin()).result()
            break
        except Exception as error:
            if not (is_lost(error) and tries_left):
                raise
    return call


async def confirm_subscription(subscription: RemoteSubscription, links: Sequence[Link]) -> None:
    """Commands are obeyed in order, so any answer shows that a worker is listening."""
    try:
        for link in links:
            await status_of(link)
    except BaseException:
        subscription()
        raise


async def status_of(link: Link) -> Any:
    return (await repeating(partial(link.call, "status"))).value
