"""Streams that run without a break while something is done to a cluster, each checked against a quiet run."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from harness.cluster import Answer, Cluster, Json, wait_for


class Traffic:
    def __init__(self, cluster: Cluster, cases: list[tuple[Json, Answer]]) -> None:
        self.cluster = cluster
        self.cases = cases
        self.is_over = threading.Event()
        self.served = [0] * len(cases)
        self.pool = ThreadPoolExecutor(len(cases))

    def __enter__(self) -> Self:
        self.clients = [self.pool.submit(self.keep_asking, index) for index in range(len(self.cases))]
        return self.flows()

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if not failure:
                self.flows()
        finally:
            self.is_over.set()
            self.pool.shutdown(wait=not failure)
        self.check()

    def keep_asking(self, index: int) -> None:
        request, expected = self.cases[index]
        for count in itertools.count(1):
            if (answer := self.cluster.answer(request)) != expected:
                raise AssertionError(f"an answer changed: {answer.token_ids}, for {expected.token_ids}")
            self.served[index] = count
            if self.is_over.is_set():
                return

    def check(self) -> None:
        for client in self.clients:
            if client.done():
                client.result()

    def flows(self) -> Self:
        """Waits until each client has had an answer to a request that it sent after this was called."""
        before = list(self.served)

        def has_flowed() -> bool:
            self.check()
            return all(now > then + bool(then) for now, then in zip(self.served, before, strict=True))

        wait_for(has_flowed)
        return self
