"""A loop of posts in PyPI's atproto that knows nothing of limits. A refusal would end it."""

import json
import os

from atproto_client import Client
from atproto_client.exceptions import InvokeTimeoutError

if __name__ == "__main__":
    client = Client(os.environ["SERVER"])
    client.login(os.environ["DID"], os.environ["PASSWORD"], fetch_bsky_profile=False)
    posts, gave_up = 0, False
    try:
        while posts < int(os.environ["POSTS"]):
            client.send_post(f"post {posts}", os.environ["DID"])
            posts += 1
    except InvokeTimeoutError:
        gave_up = True
    print(json.dumps({"posts": posts, "gaveUp": gave_up}))
