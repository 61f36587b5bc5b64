"""Servers from the `mcpServers` JSON that editors and agent programs share."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ..errors import StateError
from ..textfile import read_text
from .server import McpServer

_CODE = "mcp.invalid"
_STRING = r'("(?:[^"\\\n]|\\.)*")'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*[\s\S]*?\*/")
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])")
_VARIABLE = re.compile(r"\$\{(?:env:)?([^}]*?)(?::-([^}]*))?\}")
_TRANSPORTS = ("stdio", "local", "http", "streamablehttp")


def load_mcp_servers(path: str | os.PathLike[str]) -> list[McpServer]:
    """The file's servers, but for disabled ones. `${VAR}` and `${VAR:-default}` are filled in.

    The file names programs to run and variables to hand them, so load only one that you trust.
    """
    file = Path(path).expanduser()
    document = _parse(file, read_text(file, _CODE))
    table = document.get("mcpServers", document.get("servers")) if type(document) is dict else None
    if not isinstance(table, dict):
        raise StateError(_CODE, f'{file}: put the servers in {{"mcpServers": {{"name": ...}}}}.')
    try:
        return [_server(file, name, entry) for name, entry in table.items() if not _is_off(entry)]
    except StateError as error:
        code, problem = error.code, str(error)
    raise StateError(code, f"{file}: {problem}")


def _parse(file: Path, text: str) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table:
                raise StateError(_CODE, f"{file}: {key!r} is given twice. Keep one.")
            table[key] = value
        return table

    for leniency in (_COMMENT, _LAST_COMMA):  # blanked, so that lines keep their numbers
        text = leniency.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
    try:
        return json.loads(text, object_pairs_hook=once_each, parse_float=str)
    except json.JSONDecodeError as error:
        problem = f"{file}:{error.lineno}: {error.msg} (column {error.colno}). Fix the JSON."
    raise StateError(_CODE, problem)  # out here, as the parser's error holds the file's secrets


def _is_off(entry: object) -> bool:
    if not isinstance(entry, dict):
        return False
    disabled, enabled = (str(entry.get(key)).lower() for key in ("disabled", "enabled"))
    return disabled == "true" or enabled == "false"


def _server(file: Path, name: str, entry: object) -> McpServer:
    if not isinstance(entry, dict):
        raise StateError(_CODE, f"MCP server {name!r}: give an object with a command or a url.")
    kind = entry.get("type") or entry.get("transport") or "stdio"
    if re.sub("[-_]", "", str(kind).lower()) not in _TRANSPORTS:
        raise StateError(
            _CODE,
            f"MCP server {name!r}: the type {kind!r} is not supported. Use stdio, or http with "
            "the server's streamable HTTP address.",
        )
    url = entry.get("url") or entry.get("httpUrl") or entry.get("serverUrl")
    keys = ("command", "args", "env", "cwd", "headers")
    given = {key: entry[key] for key in keys if entry.get(key) is not None}
    options = _expand({**given, "url": url}, name)
    if isinstance(cwd := options.get("cwd"), str) and cwd:
        options["cwd"] = file.absolute().parent / os.path.expanduser(cwd)
    return McpServer(name, **options)


def _expand(value: Any, server: str) -> Any:
    def fill(match: re.Match[str]) -> str:
        variable, default = match.groups()
        if default is not None:
            return os.environ.get(variable) or default
        if variable not in os.environ:
            raise StateError(
                _CODE,
                f"MCP server {server!r} needs the variable {variable}: set it, or write "
                f"${{{variable}:-default}}.",
            )
        return os.environ[variable]

    match value:
        case dict():
            return {key: _expand(item, server) for key, item in value.items()}
        case list():
            return [_expand(item, server) for item in value]
        case str():
            return _VARIABLE.sub(fill, value)
        case int():  # a port or a switch, written without quotes
            return json.dumps(value)
    return value
