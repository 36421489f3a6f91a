"""What `systemd`, `kubernetes` and the release script write, checked with the real tools and then run."""

import contextlib
import json
import re
import shlex
import socket
import subprocess
import tarfile

import kubernetes_validate
import pytest
import yaml

from harness.cluster import ROOT, TIMEOUT_S, TINY, free_port, wait_for

NODES = [{"name": "GPU_a"}, {"name": "gpu-b", "router": True}]
ON_CARDS = [
    {"role": "prefill", "device": "cuda:0,1,2,3", "numa_node": 1},
    {"role": "decode", "device": "cuda", "tp": 4, "node": ["gpu-b", "GPU_a"]},
]


def test_systemd_accepts_the_units(configure, tool, program):
    cluster = configure(TINY, [ON_CARDS[0], {"node": "gpu-b"}], node=NODES)
    cluster.ask("systemd", "--program", str(program))
    units = sorted(cluster.folder.glob("systemd/*.service"))
    verdict = subprocess.run([tool("systemd-analyze"), "verify", *units], capture_output=True, text=True)
    assert (verdict.returncode, [line for line in verdict.stderr.splitlines() if "bulkhead" in line]) == (0, [])
    assert "NUMAPolicy=bind\nNUMAMask=1\n" in units[0].read_text() and "NUMAPolicy=local" in units[1].read_text()
    on_cards = units[0].read_text()
    assert "NoNewPrivileges" not in on_cards and "EnvironmentFile=-" in on_cards
    assert re.search("After=.*nvidia-persistenced.service nvidia-fabricmanager.service", on_cards)
    assert (cluster.folder / "systemd/default.bundle.json").stat().st_mode & 0o777 == 0o600
    assert "--user is" in cluster.run("systemd", "--user", "a\nExecStartPre=/bin/false").stderr


def fill_queue(receiver):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(BlockingIOError):
        while True:
            sender.sendto(b"", socket.MSG_DONTWAIT, receiver.getsockname())


def test_nodes_that_start_from_their_units_in_any_order_find_each_other_and_notify(configure, program, cases):
    nodes = [{"name": name, "address": f"127.0.0.1:{free_port()}"} for name in "ab"]
    operator = configure(TINY, [{"role": "prefill"}, {"role": "decode", "node": "b"}], node=nodes)
    operator.ask("systemd", "--program", str(program))
    (operator.folder / "systemd/default.bundle.json").rename(operator.folder / "bundle")

    def start_unit(name, manager):
        unit = (operator.folder / f"systemd/bulkhead-default-{name}.service").read_text()
        command = re.search("ExecStart=(.*)", unit)[1].replace("${CREDENTIALS_DIRECTORY}", str(operator.folder))
        node = configure(env={"WATCHDOG_USEC": "200000"})
        manager.bind(node.env.setdefault("NOTIFY_SOCKET", str(node.folder / "notify")))
        manager.settimeout(TIMEOUT_S)
        node.launch(*shlex.split(command)[2:])
        return node

    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as of_a,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as of_b,
    ):
        b = start_unit("b", of_b)
        wait_for(lambda: "waiting, since it cannot reach node a" in b.log() and of_b.recv(99))
        fill_queue(of_b)  # A manager that has stopped reading must not hold its node up.
        a = start_unit("a", of_a)
        wait_for(lambda: of_a.recv(99) == b"READY=1\n" and of_a.recv(99) == b"WATCHDOG=1\n", 0)
        operator.port = int(operator.status()["router"]["http"].rpartition(":")[2])
        wait_for(lambda: operator.get("/ready").status == 200)
        assert operator.answer(cases[0][0]) == cases[0][1] and b.groups()[1]["hand_offs"] == 1
        assert operator.run("down").returncode == a.process.wait() == b.process.wait() == 0


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "is not a bundle"), ("{}", "is not a bundle"), ('{"bulkhead_bundle": 3}', "has format 3")]
)
def test_a_bad_bundle_is_named(configure, text, cause):
    cluster = configure()
    (cluster.folder / "bundle").write_text(text)
    assert cause in cluster.run("up", "--bundle", "bundle").stderr


def test_the_manifests_fit_kubernetes_schema_and_request_each_nodes_cards(configure):
    cluster = configure(TINY, ON_CARDS, node=NODES)
    objects = list(yaml.safe_load_all(cluster.ask("kubernetes", "--image", "registry.example/bulkhead:1")))
    for each in objects:
        kubernetes_validate.validate(each, kubernetes_validate.latest_version(), strict=True)
    sets = {it["metadata"]["name"]: it["spec"] for it in objects if it["kind"] == "StatefulSet"}
    limits = {name: spec["template"]["spec"]["containers"][0]["resources"]["limits"] for name, spec in sets.items()}
    assert limits == {
        "bulkhead-default-gpu-a": {"nvidia.com/gpu": "6"},
        "bulkhead-default-gpu-b": {"nvidia.com/gpu": "2"},
    }
    bundle = json.loads(objects[0]["stringData"]["bundle.json"])
    pods = [f"{name}-0.{spec['serviceName']}:8002" for name, spec in sets.items()]
    assert [node["address"] for node in bundle["config"]["nodes"]] == pods


def manifests(cluster, *flags):
    objects = yaml.safe_load_all(cluster.ask("kubernetes", "--image", "registry.example/bulkhead:1", *flags))
    return {it["metadata"]["name"].removeprefix("bulkhead-default") + it["kind"]: it for it in objects}


def test_a_pod_requests_only_the_cards_that_it_uses_and_also_cores_and_memory(configure):
    found = manifests(configure(TINY, [{"device": "cuda:4,5,6,7"}]), "--env-secret", "hub")
    (container,) = next(it for it in found.values() if it["kind"] == "StatefulSet")["spec"]["template"]["spec"][
        "containers"
    ]
    requests = {"cpu": "5", "memory": str(10 << 30)}
    assert container["resources"] == {"limits": {"nvidia.com/gpu": "4"}, "requests": requests}
    assert container["envFrom"] == [{"secretRef": {"name": "hub", "optional": False}}]
    assert "[0,1,2,3]" in re.sub(r"\s", "", found["Secret"]["stringData"]["bundle.json"])


def test_replicas_become_workers_that_an_ordinary_autoscaler_can_drive(configure):
    groups = [{"name": "p", "role": "prefill", "replicas": 3}, {"name": "d", "role": "decode", "max_replicas": 8}]
    cluster = configure(TINY, [it | {"device": "cuda", "tp": 2} for it in groups], scaling={"target_wait": "1500ms"})
    found = manifests(cluster, "--namespace", "llm", "--toleration", "pool=llm:noschedule", "--service-monitor")
    assert {it["metadata"]["namespace"] for it in found.values()} == {"llm"}
    ports = {port["name"] for it in found.values() if it["kind"] == "Service" for port in it["spec"]["ports"]}
    assert {it["port"] for it in found.pop("ServiceMonitor")["spec"]["endpoints"]} <= ports
    for each in found.values():
        kubernetes_validate.validate(each, kubernetes_validate.latest_version(), strict=True)

    fixed, scaled, autoscaler = (
        found[it]["spec"] for it in ("-pStatefulSet", "-dStatefulSet", "-dHorizontalPodAutoscaler")
    )
    assert fixed["replicas"] == 3 and "replicas" not in scaled and autoscaler["maxReplicas"] == 8
    assert autoscaler["metrics"][0]["pods"]["target"]["averageValue"] == "1500m"
    pod = scaled["template"]
    assert found["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert [it["key"] for it in pod["spec"]["tolerations"]] == ["pool", "nvidia.com/gpu"]
    (container,) = pod["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "2"} and container["args"][3:5] == ["--worker", "d"]
    assert "its effect must be" in cluster.run("kubernetes", "--image", "i", "--toleration", "a:b").stderr


def test_a_pod_needs_a_key_and_keeps_its_identity_when_another_machine_writes_the_manifests(configure):
    first, second = (manifests(configure(TINY, [{"device": "cpu"}])) for _ in range(2))
    identity = first["-identitySecret"]
    pod = configure()
    assert identity["immutable"] and identity != second["-identitySecret"]
    for name, text in (second["Secret"]["stringData"] | identity["stringData"]).items():
        (pod.folder / name).write_text(text)
    # Only its addresses are changed.
    bundle = json.loads((pod.folder / "bundle.json").read_text())
    bundle["config"]["router"] |= {"http": "127.0.0.1:0", "grpc": "127.0.0.1:0"}
    bundle["config"]["telemetry"] |= {"node_metrics": "127.0.0.1:0", "recorder_dir": str(pod.folder)}
    (pod.folder / "bundle.json").write_text(json.dumps(bundle))
    pod.start("--bundle", "bundle.json", "--node", bundle["config"]["nodes"][0]["name"])
    keys = ["", *(it["-identitySecret"]["stringData"]["api-key"] for it in (second, first))]
    assert [pod.get("/v1/models", {"authorization": f"Bearer {key}"}).status for key in keys] == [401, 401, 200]
    open_to_all = json.loads(manifests(configure(), "--no-api-key")["Secret"]["stringData"]["bundle.json"])
    assert open_to_all["config"]["router"]["api_keys"] is None


def test_the_archive_serves_a_model_outside_the_checkout(configure, program, cases, tmp_path):
    command = [ROOT / "scripts/release.sh", tmp_path]
    env = {**configure().env, "CLUSTERCTL": str(program)}
    with tarfile.open(subprocess.check_output(command, env=env, text=True).strip()) as archive:
        archive.extractall(tmp_path, filter="data")
    cluster = configure()
    (cluster.program,) = tmp_path.glob("bulkhead-*/bin/clusterctl")
    assert cluster.start().answer(cases[0][0]) == cases[0][1]
    (completions,) = tmp_path.glob("bulkhead-*/share/bash-completion/completions/clusterctl")
    complete = 'source "$0"; COMP_WORDS=(clusterctl app); COMP_CWORD=1; _clusterctl clusterctl app; echo $COMPREPLY'
    assert subprocess.check_output(["bash", "-c", complete, completions], text=True) == "apply\n"
