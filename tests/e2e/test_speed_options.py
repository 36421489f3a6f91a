"""int8 and `clusterctl bench`. How fast they are is for scripts/benchmark.py."""

import json
from statistics import mean
from xml.etree import ElementTree

from harness.cluster import SMOLLM2, TINY, fetch
from harness.probes import REFERENCES, at_once, metrics, probes, reference, scores

NGRAM = {"speculation": "ngram"}


def test_int8_has_the_same_bits_however_it_is_served_and_is_near_bf16(start):
    int8 = {"quantize": "int8"}
    requests = probes(16)
    plain = start(model=int8)
    split = start(TINY, [{"role": "prefill", "tp": 3}, {"role": "decode", "tp": 2}], model={**int8, **NGRAM})
    assert [plain.answer(request) for request in requests] == at_once(split, requests)
    real = start(SMOLLM2, model=int8)
    cases = reference("smollm2-135m.json")["cases"][:2]
    errors = [
        got - wanted for it in cases for got, wanted in zip(scores(real, it["ids"])[1:], it["logprobs"], strict=True)
    ]
    assert abs(mean(errors)) < 0.02 and 0.02 < mean(map(abs, errors)) < 0.15


def test_what_cannot_be_quantized_is_refused(configure):
    assert "quantized already" in configure(REFERENCES / "qwen3_fp8", model={"quantize": "int8"}).run("up").stderr
    assert "only CPU kernels" in configure(groups=[{"device": "cuda"}], model={"quantize": "int8"}).run("up").stderr


def test_bench_reports_what_the_cluster_did(start):
    cluster = start()
    sizes = ["--prompt-tokens", "20", "--output-tokens", "9", "--requests", "6"]
    patient = ["--first-token-limit", "1h", "--gap-limit", "1h"]
    runs = json.loads(cluster.ask("bench", *sizes, *patient, "--concurrency", "1,3", "--json", "--plot", "plot.svg"))[
        "runs"
    ]
    assert [(run["concurrency"], run["served"], run["failed"]) for run in runs] == [(1, 6, 0), (3, 6, 0)]
    assert all(run["goodput_per_s"] == run["requests_per_s"] and run["token_gap_s"]["p99"] > 0 for run in runs)
    assert sum(round(run["output_tokens_per_s"] * run["seconds"]) for run in runs) == 2 * 6 * 9
    assert metrics(fetch(cluster.url("/metrics")))["bulkhead_generation_tokens_total"] == (1 + 2 * 6) * 9
    assert "Token gap, s" in "".join(ElementTree.parse(cluster.folder / "plot.svg").getroot().itertext())
    row = cluster.ask("bench", *sizes, "--rate", "50", "--first-token-limit", "0s").splitlines()[1].split()
    assert (row[:6], row[7]) == (["50", "a", "second", "6", "0", "0"], "0.00")
    assert "too few for 4 at once" in cluster.run("bench", "--requests", "2").stderr
    assert "at most 4096" in cluster.run("bench", "--prompt-tokens", "5000").stderr
