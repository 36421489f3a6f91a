"""Schemathesis holds the server to its own /openapi.json."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cluster import ROOT, TINY

# Not that all data of the right form is accepted: it may still be too long, or name no model.
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
CHECKS += ",negative_data_rejection,unsupported_method"
POOLED = "embeddings|rerank"
# A pause would hold every other request.
ORDERS = "_generation|lora_adapter|update_weights"


@pytest.mark.parametrize(
    ("path", "option"),
    [
        (TINY, f"--exclude-path-regex={POOLED}|{ORDERS}"),
        (ROOT / "tests/reference/pooling/roberta_dense", f"--include-path-regex={POOLED}"),
        (TINY, f"--include-path-regex={ORDERS}"),
    ],
    ids=["generation", "pooling", "orders"],
)
def test_schemathesis_finds_no_fault(start, tmp_path, path, option):
    cluster = start(
        path, env={"HF_HUB_OFFLINE": "1"}, model={"max_context": 64}, admission={"first_token_budget": "off"}
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", cluster.url("/openapi.json"), option]
    command += ["--checks", CHECKS, "--phases", "examples,fuzzing", "--max-examples", "15", "--seed", "1"]
    command += ["--suppress-health-check", "all", "--generation-database", "none", "--request-timeout", "120"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_each_example_is_served_and_each_parameter_is_known(tiny):
    document = tiny.get("/openapi.json").json
    bodies = {
        path: it["post"]["requestBody"] for path, it in document["paths"].items() if "requestBody" in it.get("post", {})
    }
    for path, body in bodies.items():
        if not re.search(f"{POOLED}|{ORDERS}", path):
            schema = document["components"]["schemas"][
                body["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
            ]
            [example] = schema["examples"]
            assert tiny.call(path, example).status == 200, path
            for name in schema.get("properties", ()):
                # No parameter can be this, so one that is read at all is refused for its value.
                reply = tiny.call(path, example | {name: [[[]]]})
                assert reply.status == 400 and "unsupported_parameter" not in json.dumps(reply.json), (path, name)
