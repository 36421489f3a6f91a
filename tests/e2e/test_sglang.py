"""What someone who moves from SGLang brings along: its routes, its flags, and a server to compare with."""

import json
import re
from pathlib import Path
from signal import SIGCONT, SIGSTOP

import pytest

from harness.cluster import SMOLLM2, SPLIT, TINY, Stream, free_port, read_reply, wait_for
from harness.probes import probe

GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}


def test_generate_gives_what_the_openai_route_does_in_sglangs_form(smol):
    expected = smol.answer({"prompt": "The capital of France is", "temperature": 0, "max_tokens": 8})
    request = {"text": "The capital of France is", "sampling_params": GREEDY, "return_logprob": True}
    whole = smol.call("/generate", {**request, "logprob_start_len": 0, "top_logprobs_num": 2, "rid": "mine"}).json
    meta = whole["meta_info"]
    assert (whole["text"], whole["output_ids"]) == (expected.text, expected.token_ids)
    assert [entry[0] for entry in meta["output_token_logprobs"]] == expected.logprobs
    assert [entry[0] is None for entry in meta["input_token_logprobs"]] == [True] + [False] * 4
    assert [len(top) for top in meta["output_top_logprobs"]] == [2] * 8
    assert (meta["id"], meta["finish_reason"], meta["prompt_tokens"]) == ("mine", {"type": "length", "length": 8}, 5)

    texts = [event["text"] for event in Stream(smol.send("POST", "/generate", {**request, "stream": True}))]
    assert texts[-1] == expected.text and all(expected.text.startswith(text) for text in texts)
    batch = smol.call("/generate", {"text": ["1, 2,", "a, b,"], "sampling_params": {**GREEDY, "stop": ","}}).json
    assert [it["text"] for it in batch] == [" 3", " c"]
    assert batch[0]["meta_info"]["finish_reason"] == {"type": "stop", "matched": ","}
    assert smol.call("/generate", {**request, "lora_path": "x"}).json["error"]["param"] == "lora_path"


def test_each_prompt_of_a_batch_may_have_its_own_sampling_params(tiny):
    request = {"text": ["a", "b"], "sampling_params": [{**GREEDY, "max_new_tokens": count} for count in (1, 2)]}
    assert [len(it["output_ids"]) for it in tiny.call("/generate", request).json] == [1, 2]
    assert tiny.call("/generate", {**request, "text": ["a"] * 3}).json["error"]["param"] == "sampling_params"


def test_tokenize_and_detokenize_are_each_others_inverse(smol):
    texts = ["The capital of France is", "naïve 🦀"]
    reply = smol.call("/tokenize", {"prompt": texts}).json
    assert (reply["tokens"][0], reply["count"][0], reply["max_model_len"]) == ([504, 3575, 282, 4649, 314], 5, 8192)
    assert smol.call("/detokenize", {"tokens": reply["tokens"]}).json["text"] == texts
    assert smol.call("/tokenize", {"messages": [{"role": "user", "content": "Hi"}]}).json["count"] == 31
    assert smol.call("/detokenize", {"tokens": [49152]}).status == 400
    assert smol.get("/model_info").json["model_path"] == SMOLLM2


def test_health_generate_goes_through_the_hand_off(start):
    cluster = start(TINY, SPLIT)
    before = cluster.settle()[1]["hand_offs"]
    assert cluster.get("/health_generate").status == 200
    assert cluster.settle()[1]["hand_offs"] == before + 1


def test_abort_ends_the_named_request_or_all_and_frees_their_pages(start):
    cluster = start(supervision={"watchdog": "1h"})
    cluster.signal(cluster.pids(0)[0], SIGSTOP)
    named, other = (cluster.stream({**probe(4, 100), "rid": name}) for name in ("named", "other"))
    whole = cluster.send("POST", "/generate", {"input_ids": [5, 6]})
    wait_for(lambda: len(cluster.ask_json("requests")["requests"]) == 3)
    assert cluster.call("/abort_request", {"rid": "named"}).json == {"aborted": 1}
    assert list(named)[-1]["error"]["code"] == "aborted"
    assert cluster.call("/abort_request", {}).status == 400
    assert cluster.call("/abort_request", {"abort_all": True}).json == {"aborted": 2}
    assert list(other)[-1]["error"]["code"] == "aborted"
    assert read_reply(whole).json["meta_info"]["finish_reason"]["type"] == "abort"


def test_abort_also_ends_the_prompts_of_a_batch_that_are_still_waiting(start):
    cluster = start(admission={"max_queued_requests": 1}, supervision={"watchdog": "1h"})
    cluster.signal(cluster.pids(0)[0], SIGSTOP)
    batch = cluster.send("POST", "/generate", {"input_ids": [[5, 6], [7, 8], [9, 10]]})
    wait_for(lambda: cluster.ask_json("requests")["requests"])
    assert cluster.call("/abort_request", {"abort_all": True}).json == {"aborted": 1}
    assert [it["meta_info"]["finish_reason"]["type"] for it in read_reply(batch).json] == ["abort"] * 3


def test_generate_keeps_a_stream_alive_with_blank_lines_and_takes_null_for_no_limit(start):
    cluster = start(model={"max_context": 300}, supervision={"watchdog": "1h"})
    cluster.signal(cluster.pids(0)[0], SIGSTOP)
    request = {"input_ids": [5], "sampling_params": {**GREEDY, "max_new_tokens": None}, "stream": True}
    stream = Stream(cluster.send("POST", "/generate", request))
    assert stream.response.readline() == b"\n"
    cluster.signal(cluster.pids(0)[0], SIGCONT)
    assert len(list(stream)[-1]["output_ids"]) == 299


def test_each_flag_takes_effect(configure):
    cluster = configure("/nowhere")
    port = free_port()
    flags = f"""--model-path {TINY} --tp-size 2 --host 127.0.0.1 --port {port} --context-length 512 --api-key k
        --max-queued-requests 7 --max-running-requests 5 --chunked-prefill-size 64 --watchdog-timeout 33
        --enable-hierarchical-cache --hicache-ratio 3 --max-total-tokens 1024 --served-model-name tiny"""
    cluster.start(*flags.split())
    key = {"authorization": "Bearer k"}
    (admin_key,) = cluster.folder.glob("bulkhead-*/default/admin.key")
    info = cluster.get("/get_server_info", {"authorization": f"Bearer {admin_key.read_text().strip()}"}).json
    assert (info["tokenizer_path"], info["internal_states"][0]["effective_max_running_requests_per_dp"]) == (TINY, 5)
    expected = {"context_length": 512, "max_queued_requests": 7, "max_running_requests": 5, "watchdog_timeout": 33}
    assert info.items() >= {**expected, "chunked_prefill_size": 64, "max_total_num_tokens": 1024}.items()
    assert (cluster.port, len(cluster.pids(0)), cluster.groups()[0]["host_cache"]["total_tokens"]) == (port, 2, 3072)
    assert (cluster.get("/v1/models").status, cluster.get("/v1/models", key).json["data"][0]["id"]) == (401, "tiny")
    assert "512" in cluster.post(probe(512, 1), key).json["error"]["message"]
    assert cluster.run("chat", "--max-tokens", "2", "Hi").returncode == 0


@pytest.mark.parametrize(
    "flags", ["--tp-size 0", "--hicache-size much", "--chunked-prefill-size -1", "--quantization x"]
)
def test_a_bad_flag_is_named(configure, flags):
    done = configure().run("check", *flags.split())
    assert done.returncode and flags.split()[0] in done.stderr


def test_a_host_cache_that_is_too_large_for_two_groups_is_told_the_size_that_fits(configure):
    def check(size):
        return configure(TINY, SPLIT).run("check", "--card-memory=8GB", "--host-memory=100GB", "--hicache-size", size)

    fitting = float(re.search(r'can each have is hicache_size = "([\d.]+)GiB"', check("300").stderr)[1])
    assert [check(f"{size}GiB").returncode for size in (fitting, fitting + 0.2)] == [0, 1]


def test_a_flag_that_has_no_place_here_gets_advice(configure):
    assert "never run" in configure().run("up", "--trust-remote-code").stderr


def test_verify_passes_an_equal_server_and_shows_where_another_differs(start, tiny, variant):
    arguments = ["verify", "--longest", "1024", "--against"]
    assert tiny.ask_json(*arguments, start(TINY, SPLIT).url("/v1"))["agrees"]

    config = json.loads(Path(TINY, "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 100.0
    other = start(variant(config=json.dumps(config), chat_template="{{ messages[0].content }}"))
    done = tiny.run(*arguments, other.url(""), "--json")
    failed = {finding["check"] for finding in json.loads(done.stdout)["findings"] if finding["passes"] is False}
    assert done.returncode and failed >= {"chat template", "log-probabilities, prose"}
