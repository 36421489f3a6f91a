"""Three hosts, each a network namespace with a real sshd."""

import hashlib
import json
import shutil
import socket
import ssl
from signal import SIGINT, SIGKILL

import pytest

import bulkhead
from harness.cluster import TINY, fetch, wait_for
from harness.hosts import SUBNET, Hosts, inside, obstacle
from harness.probes import probe
from harness.traffic import Traffic

POOL = {"kv_tokens": 4096}
GROUPS = [
    {"role": "prefill", "node": "a", **POOL},
    {"role": "decode", "node": "b", **POOL},
    {"role": "decode", "node": ["c", "a"], "tp": 2, "hicache_ratio": 2, **POOL},
]


@pytest.fixture
def hosts(cases):
    """The quiet run comes first, since loopback is another one in here."""
    if why := obstacle():
        pytest.skip(why)
    with Hosts("abc") as hosts:
        yield hosts


def states(cluster):
    return [group["state"] for group in cluster.groups()]


def says(cluster, text):
    return cluster.ask("logs", "--events").count(text)


def greet(hosts, name, credentials=None):
    """Opens HTTP/2 to one of a node's listeners, and returns what comes back."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if credentials:
        (hosts.folder / "peer.pem").write_text(credentials["certificate"] + credentials["key"])
        context.load_cert_chain(hosts.folder / "peer.pem")
    with socket.create_connection((hosts.addresses["b"], 8002)) as plain:
        try:
            link = context.wrap_socket(plain, server_hostname=f"{name}.bulkhead.internal") if name else plain
            link.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))
            return link.recv(9)
        except (ssl.SSLError, ConnectionError):
            return b""


def credentials_of(cluster):
    return json.loads((cluster.folder / "bulkhead/default.bundle.json").read_text())["credentials"]


def test_a_cluster_across_hosts_gives_the_same_bits_and_every_command_covers_it(hosts, program, cases, tmp_path):
    model = shutil.copytree(TINY, tmp_path / 'it\'s $(touch injected) `touch injected`; "a" model')
    cluster = hosts.cluster(program, str(model), GROUPS, "a")
    assert "on the host of c: " in cluster.ask("check") and not hosts.survivors()
    progress = cluster.ask("up", "--detach")
    assert all(f"{name}: ready" in progress for name in "abc") and "copying" not in progress
    assert f"curl -N http://{cluster.host}:8000/" in progress and not list(hosts.folder.glob("*/injected"))
    assert "running already" in cluster.run("up").stderr

    with Traffic(cluster, cases):
        wait_for(lambda: all(group["hand_offs"] for group in cluster.groups()))
        wait_for(lambda: {it["group"] for it in cluster.ask_json("requests")["requests"]} >= {"decode-0", "decode-1"})
    groups = cluster.settle()
    assert [group["failed_hand_offs"] + group["restarts"] for group in groups] == [0, 0, 0]
    assert [rank["pid"] in hosts.processes(rank["node"]) for rank in groups[2]["ranks"]] == [True, True]
    assert all(f'group="{group["name"]}"' in fetch(cluster.url("/metrics")) for group in groups)
    assert cluster.ask_json("diagnose")["verdict"] == "healthy"
    assert cluster.ask_json("drill", "--group", "decode-1", "--rank", "1")["identical"]
    assert cluster.pids(2)[0] == groups[2]["ranks"][0]["pid"]

    other = hosts.cluster(program, TINY, GROUPS, "a")
    other.ask("systemd")
    for listener in ("node", "1-0"):
        assert greet(hosts, listener, credentials_of(cluster))
        assert not greet(hosts, listener) and not greet(hosts, listener, credentials_of(other))
    assert not greet(hosts, None) and "none of its nodes can be reached" in other.run("status").stderr
    assert [path.stat().st_mode & 0o777 for path in hosts.folder.glob("*/bulkhead-0")] == [0o700] * 3

    usage = cluster.ask_json("usage")
    assert "has stopped" in cluster.ask("down")
    wait_for(lambda: not hosts.survivors())
    assert "c/node group decode-1: rank 1 was killed" in cluster.ask("logs", "--events")
    assert cluster.ask_json("usage") == usage and usage["tenants"][0]["requests"] > 0
    diagnosis = cluster.ask_json("diagnose")
    assert (diagnosis["verdict"], diagnosis["first_event"]["node"]) == ("rank_crashed", "c")


def test_a_lost_node_and_partitions_lose_no_request_and_change_no_output(hosts, program, cases):
    cluster = hosts.cluster(program, TINY, GROUPS, "a", supervision={"watchdog": "3s", "max_restarts": 100}).start()

    def is_whole(times):
        wait_for(lambda: says(cluster, "a/node node b answers again") + says(cluster, "joined the running") >= times)
        before = wait_for(lambda: (it := cluster.groups()[1])["state"] == "ready" and it)["hand_offs"]
        wait_for(lambda: cluster.groups()[1]["hand_offs"] > before)

    with Traffic(cluster, cases) as traffic:
        wait_for(lambda: cluster.groups()[1]["running"])
        hosts.kill("b")
        assert states(cluster)[1] == "unreachable"
        traffic.flows()
        is_whole(1)
        assert "node b cannot be reached" in cluster.ask_json("diagnose")["first_event"]["message"]

        cluster.process.send_signal(SIGKILL)
        for times, partition in enumerate([hosts.unplugged("b"), hosts.muted("b", "a")], 2):
            wait_for(lambda: cluster.groups()[1]["running"])
            with partition:
                wait_for(lambda: 'service="decode-0",state="unreachable"} 1' in fetch(cluster.url("/metrics")))
                traffic.flows()
            is_whole(times)

        with hosts.muted("a", "c"):
            wait_for(lambda: states(cluster)[2] != "ready")
            traffic.flows()
        wait_for(lambda: states(cluster) == ["ready"] * 3)
        hosts.kill("c")
        traffic.flows()
        assert "only its missing nodes" in cluster.ask("up", "--detach")
    cluster.settle()


def test_changes_and_an_upgrade_lose_no_request_and_change_no_output(hosts, program, cases, upgrade):
    cluster = hosts.cluster(program, TINY, GROUPS[:2], "ab")
    nodes = cluster.settings["node"]
    cluster.edit(node=nodes[:2])
    cluster.start()
    with Traffic(cluster, cases):
        cluster.edit(node=nodes, group=[GROUPS[0], {**GROUPS[1], "tp": 2}, GROUPS[2]])
        assert "+ node c\n~ group decode-0: tp from 1 to 2\n+ group decode-1\n" in cluster.ask("apply", "--yes")
        before = cluster.status()
        cluster.program = upgrade
        cluster.ask("restart", "--rolling", "--yes")
        after = cluster.status()
        assert [node["binary"] for node in after["nodes"]] == [hashlib.sha256(upgrade.read_bytes()).hexdigest()] * 3
        assert not {node["router"]["pid"] for node in before["nodes"][:2]} & {
            *hosts.processes("a"),
            *hosts.processes("b"),
        }
        cluster.edit(node=nodes[:2], group=GROUPS[:2])
        assert "- node c\n" in cluster.ask("apply", "--yes")
        wait_for(lambda: set(hosts.processes("c").values()) == {"sshd"})
    cluster.process.send_signal(SIGINT)
    assert cluster.process.wait() == 0
    wait_for(lambda: not hosts.survivors())


def test_an_sdk_stream_moves_to_another_router_when_its_node_is_lost(hosts, program):
    cluster = hosts.cluster(program, TINY, [{"node": "c"}], "ab")
    cluster.ask("up", "--detach")
    prompt = probe(40, 1)["prompt"]
    options = {"max_tokens": 800, "ignore_eos": True, "seed": 5}
    with bulkhead.Client(",".join(f"{hosts.addresses[name]}:8001" for name in "ab")) as client:
        quiet = client.generate(prompt, **options)
        stream = client.stream(prompt, **options)
        parts = [next(iter(stream))]
        hosts.kill("a")
        assert [token.id for part in [*parts, *stream] for token in part.tokens] == [token.id for token in quiet.tokens]
    assert "b/router" in cluster.ask("logs", "--request", stream.id)


def test_a_node_that_down_could_not_reach_is_reported_and_never_takes_over_the_next_launch(hosts, program, cases):
    cluster = hosts.cluster(program, TINY, GROUPS[:2], "a")
    nodes = cluster.settings["node"][:2]
    cluster.edit(node=nodes)
    cluster.ask("up", "--detach"), cluster.ask("restart", "decode-0", "--yes")
    cluster.edit(node=[{**node, "address": f"{node['address']}:9"} for node in nodes])
    assert "running already" in cluster.run("up").stderr
    cluster.edit(node=nodes[:1], group=GROUPS[:1])
    # Its machine answers that it cannot be reached, which takes no time.
    hosts.ip("switch", "route", "add", "unreachable", hosts.addresses["b"])
    assert "needs node b" in cluster.run("restart", "--rolling", "--yes").stderr
    assert "some nodes were not told (b: " in cluster.run("down").stderr
    wait_for(lambda: set(hosts.processes("a").values()) == {"sshd"})
    cluster.ask("up", "--detach")
    hosts.ip("switch", "route", "delete", "unreachable", hosts.addresses["b"])
    cluster.edit(node=nodes, group=GROUPS[:2])
    done = cluster.run("apply", "--yes")
    assert "node b: a cluster named" in done.stderr and "was rolled back" in done.stderr
    assert cluster.answer(cases[0][0]) == cases[0][1] and states(cluster) == ["ready"]


def test_a_failed_launch_names_the_node_and_the_cause_and_leaves_nothing(hosts, program, variant):
    cluster = hosts.cluster(program, TINY, GROUPS, "a")
    nodes = cluster.settings["node"]

    def fails(cause, **tables):
        cluster.edit(**{"node": nodes, "group": GROUPS, **tables})
        done = cluster.run("up", "--detach")
        assert done.returncode == 1 and cause in done.stderr and done.stderr.count("error:") == 1, done.stderr
        wait_for(lambda: not hosts.survivors())

    with inside(hosts.namespace("c")):
        taken = socket.create_server((hosts.addresses["c"], 8002))
    with taken:
        fails(f"node c: {hosts.addresses['c']}:8002 is in use already")
    fails("node b: ssh to nobody@b failed: nobody@", node=[nodes[0], {**nodes[1], "ssh": "nobody@b"}, nodes[2]])
    fails("too little memory on the host of b", group=[GROUPS[0], {**GROUPS[1], "kv_tokens": 1 << 30}])
    fails("node b: group decode-0 has numa_node = 99", group=[GROUPS[0], {**GROUPS[1], "numa_node": 99}])

    # `~` is each host's own.
    for name in "ab":
        (hosts.folder / name / "model").symlink_to(TINY)
    fails("node c: there is no folder", model={"path": "~/model"})
    config = json.loads((hosts.folder / "a/model/config.json").read_text())
    (hosts.folder / "c/model").symlink_to(variant(config=json.dumps({**config, "rms_norm_eps": 0.5})))
    fails("on node c are not the same checkpoint")

    # A node that never answers keeps the launch from ending, so the launcher is killed in the middle of it.
    cluster.edit(model={"path": TINY}, node=[*nodes[:2], {**nodes[2], "address": f"{SUBNET}.99"}])
    process = cluster.launch()
    wait_for(lambda: cluster.log().count("checking") == 3)
    process.kill()
    wait_for(lambda: not hosts.survivors())
