"""Who may come in, and how much they may bring."""

import hmac
from collections.abc import Iterable
from ipaddress import ip_address
from typing import Any

import anyio
import msgspec
from starlette.requests import Request

from .refusals import Refusal, invalid, misconfigured

TOKEN_HEADER = "x-retinue-token"
_UPLOAD_SECONDS = 30


def is_loopback(address: str) -> bool | None:
    """None for what is not an IP address, such as a name or the path of a Unix socket."""
    try:
        parsed = ip_address(address)
    except ValueError:
        return None
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def _host_name(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower()


class Door:
    def __init__(self, token: str | None, hosted: bool, hosts: Iterable[str]) -> None:
        if token is not None and not (token and all("!" <= letter <= "~" for letter in token)):
            raise misconfigured("The access token must be ASCII, with no spaces, and not empty.")
        self._token = token
        self._hosted = hosted
        self._hosts = {"localhost", *map(_host_name, hosts)}

    def is_token(self, text: str) -> bool:
        return self._token is not None and hmac.compare_digest(text.encode(), self._token.encode())

    def admit(self, request: Request) -> None:
        if self._token is None:
            self._refuse_strangers(request)
        elif not self.is_token(request.headers.get(TOKEN_HEADER, "")):
            raise Refusal(401, "INVALID_TOKEN", f"Send this server's token in {TOKEN_HEADER}.")

    def _refuse_strangers(self, request: Request) -> None:
        """With no token, a web page open on this machine must not be able to spend a key."""
        headers = request.headers
        exposed = is_loopback((request.scope.get("server") or ("",))[0]) is False
        if exposed and not self._hosted:
            message = "Beyond loopback, this server needs an access token or hosted mode."
            raise Refusal(403, "TOKEN_REQUIRED", message)
        if "origin" in headers:
            message = "Web pages are refused unless the server has an access token."
            raise Refusal(403, "FORBIDDEN_ORIGIN", message)
        name = _host_name(headers.get("host", ""))
        if not (exposed or is_loopback(name) or self._hosts & {name, "*"}):
            message = "Call this server as localhost, or have its operator allow the host name."
            raise Refusal(403, "FORBIDDEN_HOST", message)
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and media_type != "application/json":
            raise Refusal(415, "UNSUPPORTED_MEDIA_TYPE", "Send the body as application/json.")


async def read_body(request: Request, limit: int) -> bytearray:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limit:
        raise _too_large(limit)
    body = bytearray()
    with anyio.move_on_after(_UPLOAD_SECONDS):
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise _too_large(limit)
        return body
    raise Refusal(408, "REQUEST_TIMEOUT", f"Send the whole body within {_UPLOAD_SECONDS} s.")


def _too_large(limit: int) -> Refusal:
    return Refusal(413, "BODY_TOO_LARGE", f"The body is over {limit} bytes: send less.")


def fields_of(body: bytearray) -> dict[str, Any]:
    """A JSON object's fields. A null one counts as absent."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise invalid(f"The body must be a JSON object: {error}") from None
    return {name: value for name, value in fields.items() if value is not None}
