"""The driver's side of one tree of agents."""

import asyncio
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from retinue import RuntimeState

from .keyring import Keyring
from .link import Call, Link
from .protocol import Address

if TYPE_CHECKING:
    from .handle import RemoteAgent


class Family:
    """What the handles of one tree share. It lives as long as any of them."""

    def __init__(self, root_id: str, link: Link, keyring: Keyring) -> None:
        self.root_id = root_id
        self.link = link
        self.keyring = keyring
        self.members: WeakValueDictionary[str, RemoteAgent] = WeakValueDictionary()
        self.parents: dict[str, str] = {}
        self.closed: set[str] = set()
        self.subscriptions: dict[int, str] = {}  # to which agent
        self.closing: dict[str, asyncio.Event] = {}  # unusable, but their secrets are still needed

    def call(self, operation: str, id: str, version: int, *args: object, **options: object) -> Call:
        address = Address(self.root_id, id, version, self.keyring.packed())
        return self.link.call(operation, address, args, options)

    def learn(self, state: RuntimeState) -> None:
        self.keyring.confirm(state)
        if state.parent_id is not None:
            self.parents[state.runtime_id] = state.parent_id

    def is_closed(self, id: str | None) -> bool:
        return id is not None and (
            id in self.closed or id in self.closing or self.is_closed(self.parents.get(id))
        )

    def _has_ended(self, id: str | None) -> bool:
        return id is not None and (id in self.closed or self._has_ended(self.parents.get(id)))

    def drop_closed(self) -> None:
        for subscription, id in list(self.subscriptions.items()):
            if self._has_ended(id):
                del self.subscriptions[subscription]
                self.link.subscribers.retire(subscription)
        for id in list(filter(self._has_ended, [self.root_id, *self.parents])):
            self.keyring.forget(id)
            self.closed.add(id)  # in its own right, as its parent may be forgotten next
        for id in self.closed - {self.root_id, *self.members}:
            self.parents.pop(id, None)
            self.closed.remove(id)
