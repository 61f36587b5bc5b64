"""The driver's side of one tree of agents."""

from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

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
        self.open_streams: dict[Call, object] = {}

    def call(self, operation: str, id: str, version: int, *args: object, **options: object) -> Call:
        address = Address(self.root_id, id, version, self.keyring.packed())
        return self.link.call(operation, address, args, options)

    def is_closed(self, id: str | None) -> bool:
        return id is not None and (id in self.closed or self.is_closed(self.parents.get(id)))

    def drop_closed(self) -> None:
        for subscription, id in list(self.subscriptions.items()):
            if self.is_closed(id):
                del self.subscriptions[subscription]
                self.link.subscribers.retire(subscription)
        for id in list(filter(self.is_closed, [self.root_id, *self.parents])):
            self.keyring.forget(id)
            self.closed.add(id)  # in its own right, as its parent may be forgotten next
        for id in self.closed - {self.root_id, *self.members}:
            self.parents.pop(id, None)
            self.closed.remove(id)
