"""An HTTP gateway to the providers, for callers who may bring their own keys."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .app import Gateway

__all__ = ["Gateway"]

if not TYPE_CHECKING:
    # Lazy, so that the command line can list `serve` without the extra.
    def __getattr__(name: str) -> object:
        if name != "Gateway":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if not all(map(find_spec, ("starlette", "uvicorn", "re2"))):
            raise ImportError(
                'The gateway needs the extra "serve": run `pip install ".[serve]"` in a checkout '
                "of retinue."
            )
        from .app import Gateway

        return Gateway
