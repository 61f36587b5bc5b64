"""Puts secrets back into a stored state, each only where it was before."""

from collections.abc import Sequence

from msgspec.structs import replace

from retinue_providers.catalog import spec_of
from retinue_providers.route import Route, same_url
from retinue_providers.secrecy import MASK, ApiKey, mask_url

from ..errors import StoreError
from ..keys import KeySource, environment_keys, find_key
from ..state import RuntimeState, route_of, with_route


def same_place(one: Route | RuntimeState, other: Route | RuntimeState) -> bool:
    return one.provider == other.provider and same_url(one.base_url, other.base_url)


async def rekey(
    stored: RuntimeState,
    routes: Sequence[Route],
    proxies: Sequence[str | None],
    keys: Sequence[KeySource],
) -> RuntimeState:
    """Raises StoreError for a secret that was not given again."""
    proxies = [*proxies, *(route.proxy_url for route in routes)]
    own, *fallbacks = [
        await _rekey_route(route, stored, routes, proxies, keys)
        for route in (route_of(stored), *stored.fallbacks)
    ]
    return with_route(stored, own, fallbacks=tuple(fallbacks))


async def _rekey_route(
    stored: Route,
    state: RuntimeState,
    routes: Sequence[Route],
    proxies: Sequence[str | None],
    keys: Sequence[KeySource],
) -> Route:
    def likeness(route: Route) -> tuple[bool, bool]:
        return route.masked().auth == stored.auth, route.model == stored.model

    given = sorted((r for r in routes if same_place(r, stored)), key=likeness, reverse=True)
    where = f"{stored.provider} at {stored.base_url}" if stored.base_url else stored.provider
    auth = None
    if stored.auth is not None:
        auth = next((r.auth for r in given if r.auth), None) or await _look_up(stored, state, keys)
        if auth is None:
            raise _missing(state, f"its own key for {where}", "api_key= or routes=[Route.of(...)]")
    names = {name.lower() for name in stored.headers}
    headers = next((r.headers for r in given if names <= set(map(str.lower, r.headers))), None)
    if names and headers is None:
        raise _missing(state, f"headers for {where}", "routes=[Route.of(..., headers=...)]")
    proxy_url = stored.proxy_url
    if proxy_url is not None and MASK in proxy_url:
        proxy_url = next((url for url in proxies if same_url(mask_url(url), proxy_url)), None)
        if proxy_url is None:
            raise _missing(state, f"credentials for the proxy {stored.proxy_url}", "proxy_url=")
    return replace(stored, auth=auth, proxy_url=proxy_url, headers=headers if names else {})


async def _look_up(stored: Route, state: RuntimeState, keys: Sequence[KeySource]) -> ApiKey | None:
    """A key from the application's own sources. The environment's is somebody else's."""
    spec = spec_of(stored.provider)
    trusted = (None, spec.base_url, spec.environment_base_url())
    if not any(same_url(stored.base_url, url) for url in trusted):
        return None
    sources = [source for source in keys if source is not environment_keys]
    key = await find_key(sources, stored.provider, state)
    return ApiKey(key) if key else None


def _missing(state: RuntimeState, what: str, remedy: str) -> StoreError:
    return StoreError(
        "store.secret.missing",
        f"{state.runtime_id!r} had {what}, and secrets are never stored: restore with {remedy}.",
    )
