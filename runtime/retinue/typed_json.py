"""Python types to JSON Schema, and JSON to those types. Pydantic is optional."""

from pathlib import PurePath
from typing import Any

import msgspec

from retinue_providers.frozen import thaw


def _is_pydantic(kind: Any) -> bool:
    return hasattr(kind, "model_json_schema") and hasattr(kind, "model_validate_json")


def schema_of(kind: Any) -> dict[str, Any]:
    """Raises TypeError for a type that JSON cannot express."""
    shared: dict[str, Any] = {}

    def describe(custom: Any) -> dict[str, Any]:
        if _is_pydantic(custom):
            described: dict[str, Any] = custom.model_json_schema()
            shared.update(described.pop("$defs", {}))
            return described
        if isinstance(custom, type) and issubclass(custom, PurePath):
            return {"type": "string"}
        raise NotImplementedError

    schema = msgspec.json.schema(kind, schema_hook=describe)
    return schema | {"$defs": shared | schema.get("$defs", {})}


def _build(kind: Any, value: Any) -> Any:
    return (
        kind.model_validate_json(msgspec.json.encode(value)) if _is_pydantic(kind) else kind(value)
    )


def convert(value: Any, kind: Any) -> Any:
    """Raises ValueError. Lenient where the meaning is plain, as with "5" for 5."""
    return msgspec.convert(thaw(value), kind, strict=False, dec_hook=_build)


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json") if _is_pydantic(value) else str(value)


def to_builtins(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=_plain, str_keys=True)
