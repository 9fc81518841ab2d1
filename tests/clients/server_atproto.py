"""PyPI's atproto writes to the example server until it is refused."""

import json
import os

from atproto_client import Client, models
from atproto_client.exceptions import RateLimitExceededError
from atproto_client.models.common import XrpcError


def until_refused(client: Client, repo: str) -> dict[str, object]:
    note = models.ComAtprotoRepoCreateRecord.Data(
        repo=repo, collection="com.example.note", record={"text": "hello"}
    )
    for admitted in range(40):
        try:
            client.com.atproto.repo.create_record(note)
        except RateLimitExceededError as refusal:
            assert refusal.response and isinstance(refusal.response.content, XrpcError)
            return {
                "admitted": admitted,
                "class": type(refusal).__name__,
                "error": refusal.response.content.error,
                "retryAfter": refusal.retry_after,
            }
    raise AssertionError("it was never refused")


if __name__ == "__main__":
    client = Client(os.environ["SERVER"])
    client.request.add_additional_header("Authorization", f"Bearer {os.environ['TOKEN']}")
    print(json.dumps(until_refused(client, os.environ["DID"])))
