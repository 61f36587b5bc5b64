"""Other libraries' ways of annotating a parameter, as msgspec's own."""

from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

import msgspec

_CONSTRAINTS = ("ge", "gt", "le", "lt", "multiple_of", "min_length", "max_length", "pattern")


def _is_pydantic_field(value: object) -> bool:
    return any(kind.__name__ == "FieldInfo" for kind in type(value).__mro__)


def translated(parameter: Parameter, hint: Any) -> Parameter:
    """Reads pydantic's `Field`, annotated-types' bounds, and a bare string as a description."""
    kind, *notes = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    default = parameter.default
    if _is_pydantic_field(default):
        notes.append(default)
        default = Parameter.empty
    found: dict[str, Any] = {}
    for note in notes:
        if isinstance(note, str):
            found["description"] = note
        elif not isinstance(note, msgspec.Meta):
            for holder in (note, *getattr(note, "metadata", ())):
                named = {
                    name: getattr(holder, name, None) for name in (*_CONSTRAINTS, "description")
                }
                found |= {name: value for name, value in named.items() if value is not None}
        if _is_pydantic_field(note) and default is Parameter.empty and not note.is_required():
            default = note.get_default(call_default_factory=True)
    if found:
        hint = _constrained(kind, found)
        for note in notes:
            hint = Annotated[hint, note] if isinstance(note, msgspec.Meta) else hint
    return parameter.replace(annotation=hint, default=default)


def _constrained(kind: Any, found: dict[str, Any]) -> Any:
    options = get_args(kind)
    if len(options) == 2 and type(None) in options and found.keys() & set(_CONSTRAINTS):
        inner = next(option for option in options if option is not type(None))
        return Annotated[inner, msgspec.Meta(**found)] | None  # msgspec cannot bound a union
    return Annotated[kind, msgspec.Meta(**found)]
