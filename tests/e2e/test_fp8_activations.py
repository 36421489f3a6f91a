"""`model.activations = "fp8"` gives bits of its own, and the same ones however a request is served."""

import pytest

from harness.gpu_checks import CARD, UNTUNED
from harness.probes import REFERENCES, at_once, parity_error, probe, probes, scores

V4 = REFERENCES / "deepseek_v4"
FP8 = {"activations": "fp8"}


def test_on_the_cpu(start):
    plain, alone = start(V4), start(V4, model=FP8)
    groups = [{"role": "prefill", "tp": 2}, {"role": "decode", "tp": 2, "data_parallel_attention": True}]
    expected = at_once(alone, probes())
    assert at_once(start(V4, groups, model=FP8), probes()) == expected != at_once(plain, probes())
    error, bf16_error = parity_error(alone, "deepseek_v4/expected.json")
    # E4M3 keeps four bits, and bf16 eight.
    assert error < 4 * bf16_error


@pytest.mark.parametrize("cards", ["120 120", pytest.param("90 90", marks=pytest.mark.exhaustive)])
def test_on_cards(on_twin, start, cards):
    requests = [probe(length, 3, seed) for seed, length in enumerate((2, 19))]
    alone = on_twin(V4, cards=cards, model=UNTUNED | FP8).start()
    group = {**CARD, "device": "cuda:0,1", "data_parallel_attention": True}
    assert at_once(on_twin(V4, [group], cards=cards, model=UNTUNED | FP8).start(), requests) == list(
        map(alone.answer, requests)
    )
    tokens = requests[1]["prompt"]
    errors = [
        abs(a - b) for a, b in zip(scores(alone, tokens)[1:], scores(start(V4, model=FP8), tokens)[1:], strict=True)
    ]
    assert sum(errors) / len(errors) < 0.3


@pytest.mark.exhaustive
def test_every_tile_gives_the_plain_ones_bits(on_twin):
    expected = on_twin(V4, cards="120", model=UNTUNED | FP8).start().answer(probe(21, 4))
    tuned = on_twin(V4, cards="120", model=FP8).start()
    assert tuned.answer(probe(21, 4)) == expected and "dropped" not in tuned.log()


def test_it_is_refused_where_it_would_do_nothing_or_would_be_wrong(configure, on_twin, tmp_path):
    assert "needs a checkpoint in fp8 or MXFP4" in configure(model=FP8).run("check").stderr
    assert "needs sm_89" in on_twin(V4, cards="80", model=FP8).run("check").stderr
    with pytest.raises(RuntimeError, match="product, with activations in fp8"):
        on_twin(V4, model=UNTUNED | FP8, faults=["wrong-fp8-sums"]).start()
