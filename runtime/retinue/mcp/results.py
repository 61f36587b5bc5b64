"""An MCP tool's result as text and attachments."""

from base64 import b64decode
from contextlib import suppress

from mcp import types

from retinue_providers.jsontext import encode, parse
from retinue_providers.media import Document, Image

from ..errors import StateError

Piece = str | Image | Document


def pieces_of(result: types.CallToolResult) -> list[Piece]:
    pieces = [_piece(block) for block in result.content]
    structured = result.structured_content
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if structured is not None and not _repeats(structured, texts):
        pieces.append(encode(structured).decode())
    return pieces


def _piece(block: types.ContentBlock) -> Piece:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _attachment(block.data, block.mime_type)
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return _attachment(resource.blob, resource.mime_type)
        case types.ResourceLink():
            return f"[{block.name}: {block.uri}] {block.description or ''}".strip()
    return f"[Content of type {block.type} was left out.]"


def _attachment(encoded: str, media_type: str | None) -> Piece:
    # The bytes decide the type: a vendor refuses the whole history over one mislabelled image.
    for kind in (Image, Document):
        with suppress(StateError, ValueError):
            return kind(b64decode(encoded))
    return f"[An attachment of type {media_type or 'unknown'} was left out: models cannot read it.]"


def _repeats(structured: object, texts: list[str]) -> bool:
    """Servers are asked to send structured content as text too, and a model needs it once."""
    values = list(map(_parsed, texts))
    forms = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        forms += structured.values()  # the SDKs wrap what is not an object
    return any(form in (*values, *texts) or (texts and form in (values, texts)) for form in forms)


def _parsed(text: str) -> object:
    try:
        return parse(text)
    except (ValueError, RecursionError):
        return text
