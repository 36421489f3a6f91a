"""Times embedding and reranking beside sentence-transformers, on the same cores and in turns. It needs that package."""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
from sentence_transformers import CrossEncoder, SentenceTransformer

from harness.cluster import BOTH, ROOT, Cluster, build_release

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What happens to a stream when a rank is killed?"
ROUNDS = 5


def workloads() -> dict[str, list[list[str]]]:
    """Each is some requests of some texts. The words are the manual's."""
    words = (ROOT / "docs/architecture.md").read_text().split()
    words = [word for word in words if word.strip(".,").isalpha()]
    rng = random.Random(1)

    def text(least: int, most: int) -> str:
        start = rng.randrange(len(words) - most)
        return " ".join(words[start : start + rng.randint(least, most)])

    return {
        "64 sentences, one at a time": [[text(5, 25)] for _ in range(64)],
        "256 sentences at once": [[text(5, 25) for _ in range(256)]],
        "64 passages at once": [[text(40, 180) for _ in range(64)]],
    }


def embed(cluster: Cluster, texts: list[str]) -> Any:
    return [it["embedding"] for it in cluster.call("/v1/embeddings", {"input": texts}).json["data"]]


def rerank(cluster: Cluster, texts: list[str]) -> Any:
    results = cluster.call("/v1/rerank", {"query": QUERY, "documents": texts}).json["results"]
    return [it["relevance_score"] for it in sorted(results, key=lambda it: it["index"])]


def compare(own: Callable[[list[str]], Any], peer: Callable[[list[str]], Any]) -> None:
    for name, requests in workloads().items():
        seconds: list[list[float]] = [[], []]
        results = []
        for _ in range(ROUNDS):
            for taken, run in zip(seconds, (own, peer), strict=True):
                # PyTorch's threads spin for a while after their work.
                time.sleep(0.3)
                start = time.perf_counter()
                results.append(numpy.concatenate([run(texts) for texts in requests]))
                taken.append(time.perf_counter() - start)
        ours, theirs = (len(results[0]) / statistics.median(it) for it in seconds)
        error = abs(results[0] - results[1]).max()
        print(f"  {name}: {ours:.0f} texts/s against {theirs:.0f}, {ours / theirs:.2f} times, within {error:.4f}")


def main() -> None:
    program = build_release()
    print(EMBEDDER)
    with Cluster(program, EMBEDDER, BOTH) as cluster:
        compare(partial(embed, cluster), SentenceTransformer(EMBEDDER, device="cpu").encode)
    print(RERANKER)
    peer = CrossEncoder(RERANKER, device="cpu")
    with Cluster(program, RERANKER, BOTH) as cluster:
        compare(partial(rerank, cluster), lambda texts: peer.predict([(QUERY, text) for text in texts]))


if __name__ == "__main__":
    main()
