"""Every way in which a request can fail, as the caller sees it."""

import math
from collections.abc import Mapping

from retinue import LimitError, OutputError, ProviderError, RetinueError, StateError

_MISSING_KEY = "auth.apiKey.missing"
_BY_KIND = {
    "bad_request": (400, "PROVIDER_REJECTED"),
    "context_length": (400, "CONTEXT_LENGTH_EXCEEDED"),
    "not_found": (404, "MODEL_NOT_FOUND"),
    "rate_limit": (429, "PROVIDER_RATE_LIMITED"),
    "quota": (429, "PROVIDER_QUOTA_EXCEEDED"),
    "timeout": (504, "PROVIDER_TIMEOUT"),
}
_ABOUT_THE_REQUEST = ("bad_request", "context_length", "not_found")
_CALLERS_FAULT = ("params", "tools", "history", "media", "model", "prompt", "output", "authType")


class Refusal(Exception):
    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers or {}

    @property
    def body(self) -> dict[str, object]:
        return {"error": {"code": self.code, "message": str(self)}}


def invalid(message: str) -> Refusal:
    return Refusal(400, "INVALID_REQUEST", message)


def misconfigured(message: str) -> StateError:
    """The operator's mistake, found before any request."""
    return StateError("gateway.invalid", message)


def stopped() -> Refusal:
    return Refusal(503, "UNAVAILABLE", "The server stopped the request: try again.")


def is_provider_failure(error: RetinueError) -> bool:
    return isinstance(error, ProviderError) or error.code in (_MISSING_KEY, "provider.unavailable")


def refusal_for(error: RetinueError, provider: str, own_key: bool) -> Refusal:
    """`provider` is the last one tried, and `own_key` says whether the caller's key went to it."""
    if isinstance(error, ProviderError):
        return _upstream(error, provider, own_key)
    if isinstance(error, OutputError):
        return Refusal(502, "INVALID_OUTPUT", str(error))
    if isinstance(error, LimitError):
        return Refusal(502, "PROVIDER_ERROR", "The model did not finish its answer: try again.")
    if error.code == _MISSING_KEY:
        message = f"This server has no key for {provider}: send yours in x-ai-key."
        return Refusal(401, "KEY_REQUIRED", message)
    if error.code.partition(".")[0] in _CALLERS_FAULT:
        return invalid(str(error))
    message = f"This server cannot serve the request ({error.code}): tell its operator."
    return Refusal(503, "UNAVAILABLE", message)


def _upstream(error: ProviderError, provider: str, own_key: bool) -> Refusal:
    status, code = _BY_KIND.get(error.kind, (502, "PROVIDER_ERROR"))
    if error.kind == "auth" and own_key:
        status, code = 401, "INVALID_KEY"
    # Any other text could name the operator's addresses or account.
    if error.kind in _ABOUT_THE_REQUEST or (own_key and status in (401, 429)):
        message = str(error)
    else:
        cause = f"{error.kind}, status {error.status}" if error.status else error.kind
        message = f"{provider} failed ({cause}): try again later, or choose another provider."
    wait = error.retry_after
    return Refusal(status, code, message, {"retry-after": str(math.ceil(wait))} if wait else None)
