"""Posts from several threads through the manual's recipe, and counts the refusals."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

from atproto_client import Client
from atproto_client.request import Request
from paced import Pacer

if __name__ == "__main__":
    statuses: list[int] = []
    hooks = {"response": [lambda response: statuses.append(response.status_code)]}
    client = Client(os.environ["SERVER"], request=Request(event_hooks=hooks))
    client.login("user1.test", os.environ["PASSWORD"], fetch_bsky_profile=False)
    paced = Pacer(client, os.environ["BUDGET_FROM"])

    def post(number: int) -> str:
        return paced(lambda: client.send_post(str(number), os.environ["DID"])).uri

    with ThreadPoolExecutor(4) as threads:
        posts = set(threads.map(post, range(int(os.environ["POSTS"]))))
    print(json.dumps({"posts": len(posts), "refusals": statuses.count(429)}))
