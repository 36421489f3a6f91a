"""int8, speculation and `clusterctl bench`. How fast they are is for scripts/benchmark.py."""

import json
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL
from statistics import mean
from xml.etree import ElementTree

from harness.cluster import SMOLLM2, TINY, fetch
from harness.probes import REFERENCES, metrics, probe, probes, reference, scores

NGRAM = {"speculation": "ngram"}
TEXT = "The keeper lit the lamp at dusk, wound the clockwork, wrote the weather in his book and went down to supper. "


def at_once(cluster, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(cluster.answer, requests))


def guesses(cluster):
    found = metrics(fetch(cluster.url("/metrics"))).items()
    return [sum(count for name, count in found if f"spec_{kind}_tokens" in name) for kind in ("guessed", "accepted")]


def repetitive(request):
    """Biased towards two tokens, so that some guesses are right and some wrong."""
    return {
        **request,
        "logit_bias": {"7": 14, "9": 12},
        "frequency_penalty": 0.02,
        "repetition_penalty": 1.05,
        "max_tokens": 150,
    }


def test_speculation_changes_no_bit_through_hand_offs_preemption_and_a_kill(start, tiny):
    requests = [repetitive(request) for request in probes()[:7]] + [
        probe(40, 60),
        {**repetitive(probe(9, 1)), "regex": "a{40}", "ignore_eos": False},
    ]
    expected = at_once(tiny, requests)
    cluster = start(TINY, [{"role": "prefill"}, {"role": "decode", "tp": 2, "kv_tokens": 640}], model=NGRAM)
    assert [cluster.answer(request) for request in requests] == expected == at_once(cluster, requests)
    stream = cluster.stream(requests[1]).read(3)
    cluster.signal(cluster.pids(1)[1], SIGKILL)
    assert stream.finish() == expected[1]
    guessed, right = guesses(cluster)
    assert guessed > right > 0 and cluster.settle()


def test_tokens_that_were_guessed_are_cached_for_the_next_turn(start):
    cluster = start(model=NGRAM)
    for length in (58, 59, 60, 90):
        request = {**probe(7, length, 0), "logit_bias": {"70": 50}, "cache_salt": str(length)}
        turn = {**request, "prompt": request["prompt"] + cluster.answer(request).token_ids + [5, 6], "max_tokens": 1}
        assert cluster.answer_from_cache(turn)[1] == (6 + length) // 16 * 16
    assert guesses(cluster)[1] > 0


def test_a_real_model_that_copies_text_takes_fewer_steps_and_stops_in_the_same_place(start, smol):
    cluster = start(SMOLLM2, model=NGRAM)
    request = {"prompt": 3 * TEXT, "max_tokens": 60, "temperature": 0.3, "seed": 1}
    for each in (request, {**request, "stop": ["weather in"]}):
        assert cluster.answer(each) == smol.answer(each)
    assert guesses(cluster)[1] > 0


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


def test_what_cannot_be_quantized_or_guessed_is_refused(configure):
    assert "quantized already" in configure(REFERENCES / "qwen3_fp8", model={"quantize": "int8"}).run("up").stderr
    assert "only CPU kernels" in configure(groups=[{"device": "cuda"}], model={"quantize": "int8"}).run("up").stderr
    assert "model.speculation" in configure(REFERENCES / "deepseek_v4", model=NGRAM).run("up").stderr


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
