"""Which token a request that has waited may take."""

from types import SimpleNamespace

import httpx
import pytest
from harness import token

from didbot_pace._session import take_token


@pytest.mark.parametrize(("audience", "is_taken"), [("pds", True), ("elsewhere", False)])
def test_only_a_renewal_is_taken(audience: str, is_taken: bool) -> None:
    current = token("did:plc:a", aud="pds", exp=2)
    client = SimpleNamespace(request=SimpleNamespace(get_headers=lambda: current))
    headers = token("did:plc:a", aud=audience, exp=1)
    request = httpx.Request("POST", "https://a.test", headers=headers)
    take_token(request, client)
    assert (request.headers["authorization"] == current["authorization"]) == is_taken
