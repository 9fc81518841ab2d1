"""Paces the writes of one account that is logged in with PyPI's atproto."""

import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import httpx
from atproto_client import Client
from atproto_client.exceptions import RateLimitExceededError

T = TypeVar("T")


class Pacer:
    def __init__(self, client: Client, pds: str) -> None:
        told = httpx.get(f"{pds}/xrpc/_budget", headers=client.request.get_headers())
        budget = told.json() if told.is_success else {}
        self.lock = threading.Lock()
        self.seconds_per_op = self.burst = self.full_at = 0.0
        if (ops := budget.get("ops")) and budget.get("enforced", True):
            self.seconds_per_op, self.burst = 3600 / ops["perHour"], ops["burst"]
            spent = self.burst - ops.get("remaining", self.burst)
            self.full_at = time.monotonic() + spent * self.seconds_per_op

    def __call__(self, write: Callable[[], T], ops: int = 1) -> T:
        with self.lock:
            ready_at = self.full_at - (self.burst - ops) * self.seconds_per_op
            time.sleep(max(0, ready_at - time.monotonic()))
            try:
                return self.resend_if_refused(write)
            finally:
                start = max(self.full_at, time.monotonic())
                self.full_at = start + ops * self.seconds_per_op

    def resend_if_refused(self, write: Callable[[], T]) -> T:
        for refusals in range(8):
            try:
                return write()
            except RateLimitExceededError as refusal:
                backoff = 2**refusals * random.uniform(1, 1.5)
                time.sleep(refusal.retry_after or backoff)
        return write()
