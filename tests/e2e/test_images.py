"""Images, on all three chat APIs."""

import base64
import http.server
import json
import os
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGKILL, SIGSTOP

import anthropic
import openai
import pytest
from PIL import Image

from harness.cluster import BOTH, Cluster
from harness.marks import usually
from harness.pictures import about, as_file, as_url, draw, next_token_error
from harness.probes import REFERENCES, reference

PLACEHOLDER = 259
PICTURE = as_file(draw(70, 40))
TIERS = {"kv_tokens": 8192, "hicache_ratio": 2}


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response({"/picture": 200, "/moved": 302}.get(self.path, 404))
        self.send_header("location", "/picture")
        self.end_headers()
        self.wfile.write(PICTURE)


@pytest.fixture(scope="module")
def host():
    with http.server.HTTPServer(("127.0.0.1", 0), Host) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def qwen(program, host):
    router = {"image_hosts": [f"127.0.0.1:{host.server_port}"]}
    with Cluster(program, str(REFERENCES / "qwen3_vl"), BOTH, router=router) as cluster:
        yield cluster
        assert [group["restarts"] for group in cluster.settle()] == [0]


def at(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


def tokens(cluster, request):
    return cluster.call("/tokenize", {"messages": request["messages"]}).json["tokens"]


@pytest.mark.parametrize("family", usually(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma4"], "qwen3_5 gemma4"))
def test_images_agree_with_transformers_and_give_the_same_bits_however_they_are_served(start, family):
    expected = reference(f"{family}/expected.json")
    parts = expected["images"]["parts"]
    plain = start(REFERENCES / family)
    assert (
        tokens(plain, {"messages": about(parts)["messages"]})[: len(expected["images"]["ids"])]
        == expected["images"]["ids"]
    )
    assert next_token_error(plain, expected["images"]) <= expected["bf16_error"]

    groups = [{"role": "prefill", "tp": 2, "max_chunk_tokens": 50, **TIERS}, {"role": "decode", "tp": 3, **TIERS}]
    cluster = start(REFERENCES / family, groups)
    # The last edge of a page is inside an image, before it and after it.
    requests = [about(["Well. " * count, [60, 50 + count], "So?"]) for count in (0, 14, 30, 35)] + [about(parts)]
    answers = [plain.answer(request) for request in requests]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(cluster.answer, requests)) == answers
    assert cluster.settle()[1]["hand_offs"] >= 2
    for victim in (cluster.pids(0)[1], cluster.pids(1)[0]):
        cluster.signal(victim, SIGSTOP)
        stream = cluster.stream(requests[-1])
        cluster.signal(victim, SIGKILL)
        assert stream.finish() == answers[-1]
        cluster.settle()

    longer = about([*parts, "And more. " * 15])
    assert [cluster.answer_from_cache(longer)[1] > 300 for _ in range(2)] == [False, True]
    assert cluster.answer_from_cache(longer)[0] == plain.answer(longer)


def test_the_cache_is_shared_up_to_the_first_image_that_differs(qwen):
    changed = draw(70, 40)
    changed.putpixel((69, 39), (1, 2, 3))
    first, second = (
        about(["Some words before it. " * 3, file, "And after. " * 5]) for file in (PICTURE, as_file(changed))
    )
    start = tokens(qwen, first).index(PLACEHOLDER)
    assert qwen.answer_from_cache(first)[1] == 0
    assert qwen.answer_from_cache(second) == (qwen.answer(second), start - start % 16)
    assert qwen.answer(first).logprobs != qwen.answer(second).logprobs
    assert qwen.answer_from_cache(first)[1] > start + 45


def test_all_three_apis_show_the_model_the_same_prompt(qwen):
    client = openai.OpenAI(base_url=qwen.url("/v1"), api_key="none")
    claude = anthropic.Anthropic(base_url=qwen.url(""), api_key="none")
    chat = qwen.post({**about(["Before", PICTURE, "after."], 12), "temperature": 0}).json
    parts = [{"type": "input_text", "text": "Before"}, {"type": "input_image", "image_url": as_url(PICTURE)}]
    content = [*parts, {"type": "input_text", "text": "after."}]
    response = client.responses.create(
        model="any", input=[{"role": "user", "content": content}], max_output_tokens=12, temperature=0
    )
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PICTURE).decode()}
    blocks = [
        {"type": "text", "text": "Before"},
        {"type": "image", "source": source},
        {"type": "text", "text": "after."},
    ]
    asked = {"model": "any", "messages": [{"role": "user", "content": blocks}]}
    message = claude.messages.create(**asked, max_tokens=12, extra_body={"temperature": 0})
    assert chat["choices"][0]["message"]["content"] == response.output_text == message.content[0].text
    count = chat["usage"]["prompt_tokens"]
    assert response.usage.input_tokens == claude.messages.count_tokens(**asked).input_tokens == count
    # The stored response still has its image.
    again = client.responses.create(model="any", input="And?", previous_response_id=response.id, max_output_tokens=1)
    assert again.usage.input_tokens_details.cached_tokens >= count - 16


def test_a_tool_may_return_an_image_and_a_placeholder_in_text_stands_for_nothing(qwen):
    image = at(as_url(PICTURE))["messages"][0]["content"]
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [{"role": "user", "content": "What is <|image_pad|>?"}, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": image})
    assert tokens(qwen, {"messages": messages}).count(PLACEHOLDER) == 1 + 9 * 5
    assert qwen.post({"messages": messages, "max_tokens": 1}).status == 200


def test_each_kind_of_file_is_read_as_pillow_reads_it(qwen):
    picture = draw(64, 48)
    turned = Image.Exif()
    turned[0x0112] = 6
    same = [
        (as_file(picture.convert("RGBA")), picture),
        (as_file(picture.convert("L")), picture.convert("L")),
        (as_file(picture, "WEBP", lossless=True), picture),
        (as_file(picture.quantize(), "GIF"), picture.quantize()),
        (as_file(picture.rotate(90, expand=True), exif=turned), picture),
    ]
    for file, meant in same:
        assert qwen.answer(about([file])) == qwen.answer(about([as_file(meant.convert("RGB"))]))
    assert tokens(qwen, about([as_file(picture, "JPEG", exif=turned)])).count(PLACEHOLDER) == 48
    wrapped = "data:;base64," + base64.encodebytes(PICTURE).decode().rstrip("=\n")
    assert tokens(qwen, at(wrapped)) == tokens(qwen, about([PICTURE]))


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PICTURE[24:29]
    return PICTURE[:12] + header + struct.pack(">I", zlib.crc32(header)) + PICTURE[33:]


def test_a_bad_image_is_a_400_that_names_it(qwen):
    for url, cause in [
        (as_url(b"not a picture"), "not a PNG"),
        (as_url(as_file(draw(8, 8), "BMP")), "not a PNG"),
        (as_url(PICTURE[:200]), "cannot be used"),
        (as_url(as_file(draw(70, 40), "JPEG")[:-200]), "cut short"),
        ("data:image/png;base64,%%%", "not base64"),
        (as_url(claiming(20_000, 20_000)), "160 MiB"),
        (as_url(as_file(draw(402, 2))), "200 times"),
        ("file:///picture.png", "not a data:"),
    ]:
        reply = qwen.post(at(url))
        error = reply.json["error"]
        assert (reply.status, error["param"], cause in error["message"]) == (400, "messages[0].content[0]", True), error
    error = qwen.post(about([PICTURE] * 257)).json["error"]
    assert "limit is 256" in error["message"] and error["code"] == "invalid_image"
    assert qwen.post(about([PICTURE] * 100)).json["error"]["code"] == "context_length_exceeded"


def test_truncation_leaves_out_an_image_whole(qwen):
    request = about([PICTURE, "One", [50, 50], "Two"])
    whole = tokens(qwen, request)
    end = whole.index(PLACEHOLDER) + 45
    assert (
        qwen.answer({**request, "truncate_prompt_tokens": len(whole) - end + 5}).usage["prompt_tokens"]
        == len(whole) - end
    )


def test_only_listed_hosts_are_asked_and_no_redirect_is_followed(qwen, host, start):
    listed = f"http://127.0.0.1:{host.server_port}"
    assert qwen.answer({**at(f"{listed}/picture"), "max_tokens": 6, "seed": 1}) == qwen.answer(about([PICTURE]))
    for path, status in [("/moved", "302"), ("/gone", "404")]:
        assert status in qwen.post(at(listed + path)).json["error"]["message"]
    by_default = start(REFERENCES / "qwen3_vl")
    for cluster, url in [(by_default, listed), (qwen, f"http://localhost:{host.server_port}")]:
        assert "router.image_hosts" in cluster.post(at(f"{url}/picture")).json["error"]["message"]
    assert host.asked == ["/picture", "/moved", "/gone"]


def test_max_image_tokens_takes_the_place_of_the_checkpoints_bound(start):
    for family, most, count in [("qwen3_vl", 12, 8), ("gemma4", 35, 28)]:
        cluster = start(REFERENCES / family, model={"max_image_tokens": most})
        assert tokens(cluster, about([PICTURE])).count(PLACEHOLDER) == count
        assert cluster.post(about([PICTURE])).status == 200


def test_a_model_that_reads_only_text_serves_text_and_says_why_it_refuses_images(start, variant, tiny):
    bare = variant(REFERENCES / "qwen3_vl")
    os.remove(Path(bare, "preprocessor_config.json"))
    config = reference("gemma4/config.json")
    config["vision_config"]["use_clipped_linears"] = True
    for cluster, cause in [
        (tiny, "no vision tower"),
        (start(bare), "preprocessor_config.json"),
        (start(REFERENCES / "kimi_k25"), "kimi_k25"),
        (start(variant(REFERENCES / "gemma4", config=json.dumps(config))), "use_clipped_linears"),
        (start(REFERENCES / "qwen3_vl", model={"max_image_tokens": 0}), "max_image_tokens"),
    ]:
        assert cause in cluster.post(about([PICTURE])).json["error"]["message"]
        assert cluster.post(about(["Hello"])).status == 200
        assert not cluster.get("/model_info").json["has_image_understanding"]
