"""A deterministic stand-in for a model. Its text always says that it is a mock."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any
from zlib import crc32

from .catalog import ProviderSpec
from .draft import Draft
from .jsontext import encode
from .link import Link
from .provider import Provider, Request
from .schemas import follow
from .usage import Usage

_FORMATS = {
    "date-time": "2000-01-01T00:00:00Z",
    "date": "2000-01-01",
    "time": "00:00:00",
    "uuid": "00000000-0000-0000-0000-000000000000",
    "email": "mock@example.com",
    "uri": "https://example.com/mock",
}
_MOST_VALUES = 10_000
_DIMENSIONS = 64


class MockProvider(Provider):
    async def generate(self, request: Request, link: Link, draft: Draft) -> None:
        if request.output_schema is not None:
            answer = encode(_Sampler(request.output_schema).sample(request.output_schema)).decode()
        else:
            answer = f"[mock] {' '.join(request.messages[-1].text.split())[:200]}"
        words = re.findall(r"\S+\s*", answer)
        for word in words:
            draft.text(word)
        read = sum(len(message.text.split()) for message in request.messages)
        draft.usage = Usage(read + len(request.system.split()), len(words))
        await draft.publish()

    async def embed(
        self, texts: Sequence[str], model: str, link: Link, draft: Draft
    ) -> list[list[float]]:
        draft.usage = Usage(sum(len(text.split()) for text in texts))
        return [_word_counts(text) for text in texts]


def _word_counts(text: str) -> list[float]:
    """A unit vector. Texts are close when they share words, whatever they mean."""
    counts = [0] * _DIMENSIONS
    for word in re.findall(r"\w+", text.lower()) or [text]:
        counts[crc32(word.encode()) % _DIMENSIONS] += 1
    length = math.hypot(*counts)
    return [count / length for count in counts]


class _Sampler:
    """Makes the smallest value that a schema allows, within a bound on its size."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._left = _MOST_VALUES

    def sample(self, schema: Any, depth: int = 0) -> Any:
        self._left -= 1
        if not isinstance(schema, Mapping) or depth > 20 or self._left < 0:
            return None
        node = follow(self._root, schema)
        for branch in node.pop("allOf", ()):
            node = self._merge(node, branch)
        if "const" in node or node.get("enum"):
            return node["const"] if "const" in node else node["enum"][0]
        if branches := node.pop("anyOf", None) or node.pop("oneOf", None):
            # Null ends a recursive type.
            branch = {"type": "null"} if {"type": "null"} in branches else branches[0]
            return self.sample(self._merge(node, branch), depth + 1)
        kind = node.get("type", "object" if "properties" in node else "string")
        match kind if isinstance(kind, str) else kind[0]:
            case "object":
                fields = node.get("properties", {})
                required = node.get("required", ())
                return {name: self.sample(fields.get(name, {}), depth + 1) for name in required}
            case "array":
                fixed = node.get("prefixItems", [])
                more = min(node.get("minItems", 0) - len(fixed), self._left)
                items = [*fixed, *[node.get("items", {})] * more]
                return [self.sample(item, depth + 1) for item in items]
            case "string":
                text = _FORMATS.get(node.get("format", ""), "mock")
                length = min(node.get("minLength", 0), 1000)
                return text.ljust(length, "k")[: node.get("maxLength")]
            case "integer" | "number":
                return _number(node)
            case "boolean":
                return False
        return None

    def _merge(self, node: dict[str, Any], branch: Any) -> dict[str, Any]:
        other = follow(self._root, branch) if isinstance(branch, Mapping) else {}
        merged = node | other
        if "properties" in merged:
            merged["properties"] = {**node.get("properties", {}), **other.get("properties", {})}
            merged["required"] = [*node.get("required", ()), *other.get("required", ())]
        return merged


def _number(node: Mapping[str, Any]) -> float:
    low = node.get("minimum", node.get("exclusiveMinimum", -math.inf))
    high = node.get("maximum", node.get("exclusiveMaximum", math.inf))
    step = node.get("multipleOf", 1)
    nearest = math.floor(min(max(0, low), high) / step)
    barred = (node.get("exclusiveMinimum"), node.get("exclusiveMaximum"))
    candidates = (count * step for count in (nearest, nearest + 1, nearest - 1))
    fitting = (value for value in candidates if low <= value <= high and value not in barred)
    value: float = next(fitting, (low + high) / 2)
    return value


def provider(spec: ProviderSpec, pools: object) -> Provider:
    return MockProvider()
