"""Server-sent events, marked so that a fault can be placed among them."""

import json
import secrets
from typing import Any, Literal, NamedTuple


class Frame(NamedTuple):
    data: bytes
    kind: Literal["text", "terminal", "other"] = "other"


def encode(value: Any) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:  # half a surrogate pair can travel only as an escape
        return json.dumps(value, separators=(",", ":")).encode()


def data(value: Any) -> bytes:
    return b"data: " + encode(value) + b"\n\n"


def event(name: str, /, **fields: Any) -> bytes:
    return f"event: {name}\n".encode() + data({"type": name, **fields})


def new_id(prefix: str, length: int = 24) -> str:
    return prefix + secrets.token_hex(length)[:length]


def position_after(frames: list[Frame], deltas: int) -> int:
    """How many frames go out before a fault that follows this many text deltas."""
    texts = [index for index, frame in enumerate(frames) if frame.kind == "text"]
    if texts and deltas <= len(texts):
        return texts[deltas - 1] + 1 if deltas else texts[0]
    return next(index for index, frame in enumerate(frames) if frame.kind == "terminal")
