"""Reasoning signatures that carry their own text and proof, so checking needs no memory."""

import base64
import hmac
import json

from .seen import Seen

_MAC_BYTES = 32


def sign(seen: Seen, thinking: str, prefix: str = "") -> str:
    return base64.b64encode(_token(seen, thinking, prefix)).decode()


def is_genuine(signature: str, seen: Seen, thinking: str, prefix: str = "") -> bool:
    # Google's SDK decodes a signature and writes it again in the URL-safe alphabet.
    if seen.wire == "gemini":
        signature = _standard(signature)
    return signature == sign(seen, thinking, prefix)


def sealed_text(signature: str) -> str:
    """The thinking that a signature claims to stand for."""
    try:
        return base64.b64decode(_standard(signature))[_MAC_BYTES:].decode(errors="surrogatepass")
    except ValueError:
        return ""


def _standard(signature: str) -> str:
    return signature.replace("-", "+").replace("_", "/")


def _token(seen: Seen, thinking: str, prefix: str) -> bytes:
    signed = json.dumps([seen.wire, seen.model, seen.key, thinking, prefix]).encode()
    return hmac.digest(b"test vendor", signed, "sha256") + thinking.encode(errors="surrogatepass")
