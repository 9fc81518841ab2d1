"""What a request is to a rate limit: whose it is, what it resembles and what it costs."""

import base64
import json
import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

import httpx

_CREDENTIAL = re.compile(r"authorization|cookie|api.?key|(^|[-_])token$|^key$", re.IGNORECASE)
_CURSOR = re.compile(r"page|next|continuation|sync", re.IGNORECASE)
# A short segment with a digit among letters is a name, such as `v2beta1` or `ec2`.
_ID = re.compile(r"(?<!/xrpc)/(\d+|(?=[^/]{8})[^/\d]*\d[^/]*)(?![^/])")
_LOGIN_FIELDS = ("identifier", "username", "email")
_RECORD_WRITE = re.compile(r"/xrpc/com\.atproto\.repo\.(?:(create|put|delete)Record|applyWrites)$")
_PDS_POINTS = {"create": 3, "put": 2, "update": 2, "delete": 1}


@dataclass(frozen=True)
class Profile:
    account: Hashable
    """The server, and the caller on it."""
    route: Hashable
    """An account's requests with equal routes are taken to spend the same limits."""
    pattern: Hashable
    """Its route, without the ids in its path."""
    ops: int
    points: int
    """What a stock PDS charges for the records that it writes."""
    size: int
    can_resend: bool


def profile(request: httpx.Request) -> Profile:
    url, headers = request.url, request.headers
    is_in_memory = isinstance(request.stream, httpx.ByteStream)
    content = request.read() if is_in_memory else b""
    is_json = "json" in headers.get("content-type", "")

    caller: Hashable = claims(headers.get("authorization", "")).get("sub")
    if not isinstance(caller, str):
        pairs = [*headers.items(), *url.params.items()]
        keys = [(k, v) for k, v in pairs if _CREDENTIAL.search(k) and not _CURSOR.search(k)]
        # A login often has a cookie already.
        is_signed_in = any(name != "cookie" for name, _ in keys)
        caller = (*keys, *([] if is_signed_in else _login(headers, content)))

    writes = []
    if is_json and (method := _RECORD_WRITE.search(url.path)):
        body = _json_object(content)
        batch = [{**body, "$type": method[1]}] if method[1] else body.get("writes")
        if isinstance(batch, list):
            writes = [write for write in batch if isinstance(write, dict)]
    collections = frozenset(str(write.get("collection")) for write in writes)
    actions = [str(write.get("$type")).rpartition("#")[2] for write in writes]

    length = headers.get("content-length", "")
    return Profile(
        account=(url.scheme, url.netloc, headers.get("atproto-proxy"), caller),
        pattern=(request.method, _ID.sub("/*", url.path), collections),
        route=(request.method, url.path, collections),
        ops=max(len(writes), 1),
        points=sum(_PDS_POINTS.get(action, 1) for action in actions),
        size=int(length) if length.isdecimal() else 0,
        can_resend=is_in_memory and "dpop" not in headers,  # A proof is good for one request.
    )


def _login(headers: httpx.Headers, content: bytes) -> list[str]:
    """Servers count logins for each account, which only the body names."""
    if "x-www-form-urlencoded" in (kind := headers.get("content-type", "")):
        fields: dict[str, Any] = dict(parse_qsl(content.decode(errors="replace")))
    else:
        fields = _json_object(content) if "json" in kind else {}
    return [str(fields[name]) for name in _LOGIN_FIELDS if name in fields]


def claims(authorization: str) -> dict[str, Any]:
    """The claims of the header's JWT, unverified. They are empty for any other credential."""
    try:
        _, payload, _ = authorization.split(".")
        return _json_object(base64.urlsafe_b64decode(payload + "=="))
    except ValueError:
        return {}


def _json_object(text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
