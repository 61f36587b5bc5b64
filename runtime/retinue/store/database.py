"""What differs between databases. One is used by one thread."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Row = Sequence[Any]

NOBODY = 0

# `owner` names the lock of the team that writes an agent, and is NOBODY once it has let go.
# `claim` is new with each spawn or restore, and a write that does not carry it is refused.
TABLES = (
    """CREATE TABLE retinue_agents (
        runtime_id TEXT PRIMARY KEY,
        parent_id TEXT,
        session_id TEXT NOT NULL,
        name {bytes} NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL,
        owner BIGINT NOT NULL,
        claim BIGINT NOT NULL,
        length BIGINT NOT NULL
    )""",
    "CREATE INDEX retinue_agents_by_parent ON retinue_agents (parent_id)",
    """CREATE TABLE retinue_records (
        runtime_id TEXT NOT NULL,
        position BIGINT NOT NULL,
        data {bytes} NOT NULL,
        PRIMARY KEY (runtime_id, position)
    )""",
)


def new_token() -> int:
    return secrets.randbits(62) + 1


class Database(ABC):
    """While it is open it holds the lock named `owner`, which dies with its process."""

    owner: int

    @abstractmethod
    def transact(self, work: Callable[[], T], *, writing: bool = True) -> T:
        """Run `work`, perhaps more than once, in a transaction. Raises StoreError."""

    @abstractmethod
    def execute(self, sql: str, *values: object) -> Sequence[Row]:
        """Each `?` takes a value."""

    @abstractmethod
    def execute_on_rows(self, sql: str, types: Sequence[str], rows: Sequence[Row]) -> None:
        """`{rows}` stands for a query that gives the rows, as column1, column2 and so on."""

    @abstractmethod
    def lock_agents(self, runtime_ids: Sequence[str]) -> Sequence[Row]:
        """Their runtime_id, owner, claim and length, fixed until the transaction ends."""

    @abstractmethod
    def is_alive(self, owner: int) -> bool:
        """Whether another team holds that lock."""

    @abstractmethod
    def close(self) -> None:
        """Never raises."""

    def read_records(self, runtime_id: str) -> Sequence[bytes]:
        sql = "SELECT data FROM retinue_records WHERE runtime_id = ? ORDER BY position"
        return [data for (data,) in self.execute(sql, runtime_id)]
