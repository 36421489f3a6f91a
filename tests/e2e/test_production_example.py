"""examples/production.toml, with its own settings but small models, on this machine."""

import shutil
import ssl
import subprocess
import tomllib

from harness import weights
from harness.cluster import ROOT, TINY, free_port, wait_for
from harness.probes import probe

CERTIFICATE = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"


def test_it_plans_and_serves_every_tenant(configure, tiny):
    example = tomllib.loads((ROOT / "examples/production.toml").read_text())
    del example["name"], example["telemetry"]
    for model in example["model"]:
        model["path"] = TINY
    for node in example["node"]:
        node["address"] = f"127.0.0.1:{free_port()}"
    example["router"] |= {"http": "127.0.0.1:0", "grpc": "127.0.0.1:0"}
    groups = example.pop("group")
    operator = configure(TINY, groups, **example)
    folder = operator.folder
    [(folder / name).mkdir() for name in ("keys", "tls")]
    [(folder / f"keys/{name}.txt").write_text(name) for name in ("admin", "assistants", "search", "batch")]
    subprocess.run([*CERTIFICATE.split(), "-keyout", "key.pem", "-out", "cert.pem"], cwd=folder / "tls", check=True)
    weights.adapter(folder / "adapters/sql", 0)
    assert "cuda:3" in operator.ask("check", "--card-memory", "80GB", "--host-memory", "1000GB")

    small = {"device": "cpu", "kv_tokens": 4096, "hicache_size": "10MB", "disk_cache_dir": str(folder / "kv")}
    operator.edit(group=[group | small for group in groups])
    operator.ask("systemd")
    bundle = shutil.move(folder / "systemd/default.bundle.json", folder)
    nodes = {node["name"]: configure() for node in example["node"]}
    [node.launch("--bundle", bundle, "--node", name) for name, node in nodes.items()]
    wait_for(lambda: all("Ready in" in node.log() for node in nodes.values()))
    operator.port = int(operator.status()["router"]["http"].rpartition(":")[2])
    operator.tls = ssl.create_default_context(cafile=folder / "tls/cert.pem")

    def answer(tenant, model):
        return operator.answer(probe(100, 5) | {"model": model}, {"authorization": f"Bearer {tenant}"})

    expected = tiny.answer(probe(100, 5))
    assert answer("assistants", "gpt-4o") == answer("batch", "small") == expected != answer("search", "sql")
    operator.ask("scale", "chat", "3")
    assert [group["name"] for group in operator.settle()] == ["chat", "chat.1", "chat.2", "canary", "small", "small.1"]
    assert {it["name"]: it["output_tokens"] for it in operator.ask_json("usage")["tenants"]} == dict.fromkeys(
        ("assistants", "batch", "search"), 5
    )
