"""Reads the text files that people write, as their editors save them."""

import codecs
from pathlib import Path

from .errors import StateError

_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(path: Path, code: str) -> str:
    """The text with no byte order mark and with plain line feeds. Raises StateError(code)."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StateError(code, f"Cannot read {path} ({error.strerror}): check the path.") from None
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        bad = error.start
    else:
        if (bad := text.find("\0")) < 0:
            return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    # Raised out here because the decoder's error holds the whole file, secrets and all.
    line = data.count(b"\n", 0, bad) + 1
    raise StateError(code, f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.")
