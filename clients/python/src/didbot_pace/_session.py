"""Renews a token that has run out while its request waited.

PyPI's atproto refreshes its token before the transport runs, and never sends a request again. The
transport must not refresh the session itself: that retires the refresh token which the client
holds, and which the app may have saved. So it has the client do it. httpx gives a transport no way
to its caller, so the client is looked up on the call stack, and only its public methods are used.
"""

import inspect
import time
from typing import Any

import httpx

from ._request import claims

# The client refreshes a token that has under 15 minutes left.
_MARGIN = 300
_RENEWED = ("exp", "iat", "jti", "nbf")


def client_to_renew(request: httpx.Request) -> Any:
    """The atproto client that is sending `request`, if the request's token is about to expire."""
    if not is_expiring(request):
        return None
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        if hasattr(type(caller), "export_session_string"):
            return caller
        frame = frame.f_back
    return None


def is_expiring(request: httpx.Request) -> bool:
    token = claims(request.headers.get("authorization", ""))
    is_access_token = "sub" in token and token.get("scope") != "com.atproto.refresh"
    expiry = token.get("exp")
    return is_access_token and isinstance(expiry, int) and expiry < time.time() + _MARGIN


def take_token(request: httpx.Request, client: Any) -> None:
    """Gives `request` the client's current token, if that is a renewal of its own."""
    current = httpx.Headers(client.request.get_headers()).get("authorization", "")
    if _grant(current) == _grant(request.headers["authorization"]):
        request.headers["authorization"] = current


def _grant(authorization: str) -> dict[str, Any]:
    """Whom a token is for, and at which server."""
    return {name: value for name, value in claims(authorization).items() if name not in _RENEWED}
