"""What a tool returned or raised, as something that a model can read."""

from typing import Any

from retinue_providers.jsontext import encode
from retinue_providers.media import Document, Image

from ..typed_json import to_builtins


def render(value: Any) -> tuple[str, tuple[Image | Document, ...]]:
    items = value if isinstance(value, list | tuple) else [value]
    if media := tuple(item for item in items if isinstance(item, Image | Document)):
        rest = (item for item in items if not isinstance(item, Image | Document))
        return "\n".join(map(_text, rest)), media
    return _text(value), ()


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    try:
        plain = to_builtins(value)
    except (TypeError, ValueError, RecursionError):
        return str(value)
    return plain if isinstance(plain, str) else encode(plain).decode()


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def clip(text: str, limit: int) -> str:
    """Keep the start and the end, and say how much went."""
    if len(text) <= limit:
        return text
    tail = limit // 4
    notice = f"[... {len(text) - limit} of {len(text)} characters were cut here ...]"
    return f"{text[: limit - tail]}\n{notice}\n{text[len(text) - tail :]}"
