"""The endpoints that need no script: embeddings, model lists and token counts."""

import base64
import hashlib
import math
import struct
from collections.abc import Iterator
from typing import Any

from .seen import Seen, texts_in

_OPENAI = ("gpt-6.2-sol", "gpt-5.5", "gpt-4.1", "text-embedding-3-small")
MODELS = {
    "anthropic": ("claude-opus-5-6", "claude-sonnet-5-6", "claude-haiku-4-5"),
    "openai": _OPENAI,
    "openai-chat": _OPENAI,
    "gemini": ("gemini-4-hydrogen", "gemini-3.8-flash", "gemini-embedding-001"),
    "mistral": ("mistral-large-latest",),
    "deepseek": ("deepseek-reasoner",),
}


def embedding_of(text: str, dimensions: int | None = None) -> list[float]:
    """A unit vector, 8 long by default, that float32 holds exactly: compare it with `==`."""
    values = [byte - 127.5 for byte in hashlib.shake_128(text.encode()).digest(dimensions or 8)]
    length = math.hypot(*values)
    return list(struct.unpack(f"<{len(values)}f", _packed([value / length for value in values])))


def _packed(vector: list[float]) -> bytes:
    return struct.pack(f"<{len(vector)}f", *vector)


def _inputs(seen: Seen) -> list[tuple[str, int | None]]:
    """Each text to embed, with the size asked for."""
    if seen.wire == "gemini":
        return [
            ("".join(texts_in(request["content"]["parts"])), _gemini_size(request))
            for request in seen.body.get("requests", [seen.body])
        ]
    given = seen.body["input"]
    texts = [given] if isinstance(given, str) else given
    return [(text, seen.body.get("dimensions")) for text in texts]


def _gemini_size(request: dict[str, Any]) -> Any:
    return (request | request.get("embedContentConfig", {})).get("outputDimensionality")


def embedding_rules(seen: Seen) -> Iterator[str]:
    inputs, most = _inputs(seen), 100 if seen.wire == "gemini" else 2048
    if not 1 <= len(inputs) <= most:
        yield f"a batch holds 1 to {most} texts, not {len(inputs)}"
    if not all(text and isinstance(text, str) for text, _ in inputs):
        yield "a text to embed is empty, or not a string"


def look_up(seen: Seen) -> dict[str, Any]:
    if seen.action == "count":
        return {"input_tokens": len(seen.raw) // 4}
    return _embeddings(seen) if seen.action == "embed" else _models(seen.wire)


def _embeddings(seen: Seen) -> dict[str, Any]:
    inputs = _inputs(seen)
    vectors: list[Any] = [embedding_of(text, size) for text, size in inputs]
    if seen.wire == "gemini":
        if "requests" not in seen.body:
            return {"embedding": {"values": vectors[0]}}
        return {"embeddings": [{"values": vector} for vector in vectors]}
    if seen.body.get("encoding_format") == "base64":
        vectors = [base64.b64encode(_packed(vector)).decode() for vector in vectors]
    tokens = sum(len(text.split()) for text, _ in inputs)
    rows = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": seen.model, "data": rows, "usage": usage}


def _models(wire: str) -> dict[str, Any]:
    names = MODELS[wire]
    if wire == "gemini":
        return {"models": [_gemini_model(name) for name in names]}
    if wire == "anthropic":
        fixed = {"type": "model", "created_at": "2026-01-01T00:00:00Z", "lifecycle": "active"}
        limits = {"max_input_tokens": 200_000, "max_tokens": 64_000}
        rows = [{"id": name, "display_name": name, **fixed, **limits} for name in names]
        return {"data": rows, "has_more": False, "first_id": names[0], "last_id": names[-1]}
    listed = [{"id": name, "object": "model", "created": 1, "owned_by": "system"} for name in names]
    return {"object": "list", "data": listed}


def _gemini_model(name: str) -> dict[str, Any]:
    return {
        "name": f"models/{name}",
        "displayName": name,
        "inputTokenLimit": 1_048_576,
        "outputTokenLimit": 65_536,
        "supportedGenerationMethods": ["embedContent" if "embed" in name else "generateContent"],
    }
