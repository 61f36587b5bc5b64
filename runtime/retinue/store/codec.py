"""A record as stored: a checksum of its place and content, a space, and one line of JSON."""

from collections.abc import Sequence
from zlib import crc32

import msgspec

from retinue_providers.jsontext import encode

from ..errors import StateError, StoreError
from .records import AnyRecord, Record

FORMAT_VERSION = 1

_LARGEST = 512 << 20  # both databases refuse a value near 1 GB
_DECODER = msgspec.json.Decoder(AnyRecord)


def encode_record(position: int, record: Record) -> bytes:
    try:
        body = encode(record)
        _DECODER.decode(body)  # or a hand-made message would cost the agent at its next restore
    except msgspec.ValidationError as error:
        problem = f"is malformed ({error})"
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        problem = f"is not JSON ({type(error).__name__})"
    else:
        if len(body) <= _LARGEST:
            return b"%08x %b" % (crc32(body, position), body)
        problem = f"is over {_LARGEST >> 20} MB"
    raise StoreError(
        "store.record.invalid",
        f"A record {problem}: close the agent and restore it, to go on from before that record.",
    )


def decode_records(runtime_id: str, lines: Sequence[bytes], length: int) -> list[Record]:
    """`length` is how many there should be."""
    records: list[Record] = []
    for position, line in enumerate(lines):
        body = line[9:]
        if line[:8] != b"%08x" % crc32(body, position):
            break
        try:
            records.append(_DECODER.decode(body))
        except (ValueError, StateError):
            break
    if not len(records) == len(lines) == length:
        raise StoreError(
            "store.damaged",
            f"Record {len(records)} of {runtime_id!r} is damaged or missing: recover the store "
            "from a backup, or delete this agent. Other agents are not affected.",
        )
    return records


def check_version(version: object, where: str) -> None:
    if version != FORMAT_VERSION:
        raise StoreError(
            "store.version",
            f"{where} has store format {version}, and this retinue reads format {FORMAT_VERSION}: "
            "upgrade retinue.",
        )
