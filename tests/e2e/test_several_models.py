"""Several models behind one address, and swapping one while it serves."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from signal import SIGKILL, SIGSTOP

import pytest

import bulkhead
from harness import weights
from harness.cluster import SPLIT, TINY, Cluster, fetch, wait_for
from harness.gpu_checks import CARD, UNTUNED
from harness.probes import REFERENCES, probe

SHORT, LONG = probe(40, 8, 2), probe(40, 1500, 2)
QWEN = str(REFERENCES / "qwen3")


@pytest.fixture(scope="module")
def second(program, tmp_path_factory):
    """Other weights of the tiny model's shape, and what they answer."""
    path = weights.retrained(tmp_path_factory.mktemp("second"), 1)
    with Cluster(program, path, [{}]) as cluster:
        return path, cluster.answer(SHORT)


def versioned(cluster, request):
    stream = cluster.stream(request)
    answer = stream.finish()
    assert {event["system_fingerprint"] for event in stream.events} == {stream.response.headers["x-model-version"]}
    return stream.events[0]["system_fingerprint"], answer


def test_each_name_reaches_its_own_model_and_a_failure_stays_with_one(configure, start, tiny):
    models = [{"name": "llama", "path": TINY, "aliases": ["big"]}, {"name": "qwen", "path": QWEN}]
    groups = [*({**it, "model": "big"} for it in SPLIT), {"name": "q", "model": "qwen"}]
    tenants = [{"name": "all", "key_file": "all"}, {"name": "few", "key_file": "few", "models": ["qwen"]}]
    cluster = configure(TINY, groups, model=models, tenant=tenants)
    [(cluster.folder / name).write_text(name) for name in ("all", "few")]
    everyone, few = ({"authorization": f"Bearer {name}"} for name in ("all", "few"))
    assert cluster.ask("check").count("Model: ") == 2
    cluster.start()
    llama, qwen = tiny.answer(SHORT), start(QWEN).answer(SHORT)
    asked = [{}, {"model": "llama"}, {"model": "big"}, {"model": "qwen"}]
    assert [cluster.answer(SHORT | it, everyone) for it in asked] == [llama, llama, llama, qwen]
    assert cluster.answer(SHORT, few) == qwen and cluster.post(SHORT | {"model": "big"}, few).status == 403
    listed = [[it["id"] for it in cluster.get("/v1/models", key).json["data"]] for key in (everyone, few)]
    assert listed == [["llama", "qwen", "big"], ["qwen"]]
    question = {"model": "claude", "max_tokens": 1, "messages": [{"role": "user", "content": "hi"}]}
    assert [cluster.call("/v1/messages", question, key).status for key in (everyone, few)] == [404, 200]
    formatted = {"model": "qwen", "prompt": [5], "max_tokens": 9, "regex": "[ab]{3}"}
    assert re.fullmatch("[ab]{3}", cluster.post(formatted, everyone).json["choices"][0]["text"])
    with bulkhead.Client(f"127.0.0.1:{cluster.grpc_port}", api_key="all") as client:
        stream = client.stream(SHORT["prompt"], model="qwen", max_tokens=8, temperature=0, ignore_eos=True)
        assert [token.id for token in stream.collect()[0].tokens] == qwen.token_ids
        assert stream.model == ("qwen", client.model("qwen").version)

    (frozen,) = cluster.pids(2)
    cluster.signal(frozen, SIGSTOP)
    assert cluster.answer(SHORT, everyone) == llama
    cluster.signal(frozen, SIGKILL)
    cluster.ask("restart", "--rolling", "--yes")
    assert cluster.answer(SHORT | {"model": "qwen"}, everyone) == qwen
    assert [group["model"] for group in cluster.groups()] == ["llama", "llama", "qwen"]
    served = re.findall(r'num_requests_total\{.*model_name="(\w+)".*\} (\d+)', fetch(cluster.url("/metrics")))
    assert served == [("llama", "4"), ("qwen", "6")]


@pytest.mark.parametrize("groups", [[{}], SPLIT], ids=["one", "split"])
def test_a_swap_refuses_nothing_and_an_open_stream_ends_on_the_old_weights(start, tiny, second, groups):
    cluster = start(TINY, groups, model={"name": "m"}, supervision={"drain_timeout": 0})
    router, (old, _) = cluster.status()["router"]["pid"], versioned(cluster, SHORT)
    seen, is_over = [], threading.Event()

    def keep_asking():
        while not is_over.is_set():
            seen.append(versioned(cluster, SHORT))

    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        stack.callback(is_over.set)
        stream = cluster.stream(LONG).read(3)
        (decoder,) = cluster.pids(-1)
        cluster.signal(decoder, SIGSTOP)
        cluster.edit(model={"name": "m", "path": second[0]})
        apply = pool.submit(cluster.ask, "apply", "--yes")
        wait_for(lambda: cluster.groups()[len(groups) - 1]["state"] != "ready" or len(cluster.groups()) > len(groups))
        asker = pool.submit(keep_asking)
        wait_for(lambda: any(it["state"] == "draining" for it in cluster.groups()))
        cluster.signal(decoder, SIGKILL)
        assert stream.finish() == tiny.answer(LONG)
        assert "Every process" not in apply.result()
        is_over.set()
        asker.result()
    new, answer = versioned(cluster, SHORT)
    assert new != old and answer == second[1] != tiny.answer(SHORT)
    assert seen and all(it in ((old, tiny.answer(SHORT)), (new, answer)) for it in seen)
    status = cluster.status()
    assert status["router"]["pid"] == router and [it["version"] for it in status["models"]] == [new]
    wait_for(lambda: len(list(cluster.folder.glob("*/default/model-*.tokenizer.json"))) == 1)


@pytest.mark.parametrize("spare", [48 << 20, -(1 << 30)], ids=["shrinks", "refused"])
def test_on_a_full_card_the_pool_makes_room_or_apply_says_that_both_cannot_fit(on_twin, second, spare):
    # Each group needs 2 GiB to work in, and would like a pool of 48 MiB.
    group, model = {key: value for key, value in CARD.items() if key != "kv_tokens"}, {"name": "m", **UNTUNED}
    cluster = on_twin(TINY, [group], env={"TWIN_CARD_BYTES": str((4 << 30) + spare)}, model=model).start()
    request, ranks = probe(10, 40), cluster.pids(0)
    old = versioned(cluster, request)
    stream = cluster.stream(request).read(1)
    cluster.edit(model={**model, "path": second[0]})
    done = cluster.run("apply", "--yes")
    assert stream.finish() == old[1]
    if spare < 0:
        assert "do not fit side by side" in done.stderr and cluster.pids(0) == ranks
        assert versioned(cluster, request) == old
    else:
        assert "the KV pool of both-0 shrinks" in done.stdout and done.returncode == 0, done
        assert versioned(cluster, request)[0] != old[0] and cluster.settle()[0]["kv"]["total_tokens"] == 8 * 4096


def test_in_a_swap_of_many_groups_only_the_last_waits_for_its_streams(start, tiny, second):
    cluster = start(TINY, [{"replicas": 3}], model={"name": "m"}, supervision={"drain_timeout": 0, "watchdog": "10min"})
    [cluster.signal(cluster.pids(group)[0], SIGSTOP) for group in range(3)]
    streams, last = [cluster.stream(LONG) for _ in range(3)], cluster.pids(2)[0]
    cluster.edit(model={"name": "m", "path": second[0]})
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        stack.callback(cluster.signal, last, SIGKILL)
        apply = pool.submit(cluster.ask, "apply", "--yes")
        wait_for(
            lambda: (
                sorted(it["state"] for it in cluster.groups()) == ["draining", *["ready"] * 3]
                and len({it["model_version"] for it in cluster.groups() if it["state"] == "ready"}) == 1
            )
        )
        assert cluster.answer(SHORT) == second[1]
    assert [stream.finish() for stream in streams] == [tiny.answer(LONG)] * 3
    assert apply.result().count("to the last stream") == 1


def test_a_version_follows_the_weights_bytes_and_not_their_folder(start, tiny, second, variant):
    folder = variant()
    cluster = start(folder, model={"name": "m"}, supervision={"drain_timeout": 0})
    assert versioned(cluster, SHORT) == (old := versioned(tiny, SHORT))
    stream = cluster.stream(probe(40, 3000)).read(1)
    weights.retrained(Path(folder), 1)
    cluster.ask("restart", "--rolling", "--yes")
    assert stream.finish() == tiny.answer(probe(40, 3000))
    version, answer = versioned(cluster, SHORT)
    assert version != old[0] and answer == second[1]


@pytest.mark.parametrize(
    ("path", "group", "cause"),
    [(REFERENCES / "pooling/roberta_dense", {}, "another kind"), (TINY, {"kv_tokens": 256}, "only 256 tokens")],
)
def test_a_canary_that_could_not_serve_every_request_is_refused(configure, path, group, cause):
    models = [{"name": "m", "path": TINY}, {"name": "c", "path": str(path), "canary_of": "m", "canary_share": 0.5}]
    assert cause in configure(TINY, [{}, {"model": "c", **group}], model=models).run("check").stderr


def test_a_model_that_cannot_be_loaded_changes_nothing(start, variant, cases):
    cluster = start(TINY, model={"name": "m"})
    before = (cluster.pids(0), cluster.status()["models"])
    short = Path(variant())
    (short / "model-00002-of-00003.safetensors").write_bytes(b"")
    for path, cause in (
        (short, "00002-of-00003"),
        (variant(tokenizer="{"), "tokenizer.json"),
        ("/absent", "no folder"),
    ):
        cluster.edit(model={"name": "m", "path": str(path)})
        assert cause in cluster.run("apply", "--yes").stderr
        assert (cluster.pids(0), cluster.status()["models"]) == before and cluster.answer(cases[0][0]) == cases[0][1]


def test_a_canary_gets_its_share_and_can_then_take_the_models_place(start, tiny, second):
    stable = {"name": "m", "path": TINY}
    cluster = start(TINY, [{"name": "a"}], model=[stable])
    untouched = cluster.pids(0)

    def share_of_canary(requests):
        replies = [cluster.post({**SHORT, "model": "m", "ignore_eos": True}).json for _ in range(requests)]
        texts = {"m": tiny.answer(SHORT).text, "next": second[1].text}
        assert all(reply["choices"][0]["text"] == texts[reply["model"]] for reply in replies)
        return sum(reply["model"] == "next" for reply in replies) / requests

    canary = {"name": "next", "path": second[0], "canary_of": "m", "canary_share": "25%"}
    cluster.edit(model=[stable, canary], group=[{"name": "a"}, {"name": "b", "model": "next"}])
    cluster.ask("apply", "--yes")
    # Six standard deviations.
    assert 0.07 < share_of_canary(200) < 0.43
    cluster.edit(model=[stable, canary | {"canary_share": 1}])
    cluster.ask("apply", "--yes")
    assert share_of_canary(10) == 1 and cluster.pids(0) == untouched

    kept = cluster.pids(1)
    cluster.edit(model=[{"name": "next", "path": second[0], "aliases": "m"}], group=[{"name": "b"}])
    cluster.ask("apply", "--yes")
    assert share_of_canary(10) == 1 and cluster.pids(0) == kept and len(cluster.groups()) == 1
