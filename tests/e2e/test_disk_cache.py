"""The prefix cache's tier on disk."""

import os
import stat
import subprocess
from signal import SIGKILL

import pytest

from harness import weights
from harness.cluster import TINY, wait_for
from harness.gpu_checks import CARD, UNTUNED
from harness.marks import usually
from harness.probes import REFERENCES, probe

REQUEST = probe(500, 8)


@pytest.fixture
def on_disk(tmp_path):
    return {"disk_cache_dir": str(tmp_path / "cache")}


def files(on_disk):
    return sorted(
        os.path.join(folder, name) for folder, _, names in os.walk(on_disk["disk_cache_dir"]) for name in names
    )


def fill(start, on_disk, path=TINY, **tables):
    cluster = start(path, [on_disk], **tables)
    answer, cached = cluster.answer_from_cache(REQUEST)
    cluster.ask("down")
    assert cached == 0
    return answer


@pytest.mark.parametrize(
    "family", usually(["llama", "deepseek_v4", "qwen3_5", "gemma4", "deepseek_v32"], "llama qwen3_5")
)
def test_it_outlives_the_cluster_and_serves_groups_of_another_size(start, on_disk, family):
    expected = fill(start, on_disk, REFERENCES / family)
    cluster = start(REFERENCES / family, [{"role": "prefill", "tp": 2, **on_disk}, {"role": "decode"}])
    answer, cached = cluster.answer_from_cache(REQUEST)
    assert answer == expected and cached >= 384 and cluster.settle()[0]["disk_cache"]["hit_tokens"] == cached
    assert cluster.answer_from_cache(REQUEST | {"cache_salt": "other"}) == (expected, 0)
    cluster.signal(cluster.pids(0)[1], SIGKILL)
    cluster.ask("restart", "--rolling", "--yes")
    assert cluster.answer_from_cache(REQUEST) == (expected, cached)
    cluster.flush_cache()
    assert cluster.answer_from_cache(REQUEST) == (expected, 0)


def test_an_entry_is_only_for_its_own_weights_numerics_tenant_and_user(start, configure, on_disk, tmp_path):
    fill(start, on_disk)
    modes = {stat.S_IMODE(os.stat(path).st_mode) for it in files(on_disk) for path in (it, os.path.dirname(it))}
    assert modes == {0o600, 0o700}
    fill(start, on_disk, weights.retrained(tmp_path / "same-ends", 1))
    fill(start, on_disk, model={"kv_dtype": "fp8"})
    cluster = configure(TINY, [on_disk], tenant=[{"name": "a", "key_file": "key"}])
    (cluster.folder / "key").write_text("key")
    assert cluster.start().answer_from_cache(REQUEST, {"authorization": "Bearer key"})[1] == 0


def tear(path, _):
    os.truncate(path, os.path.getsize(path) // 2)


def flip(path, _):
    weights.overwrite(type(REFERENCES)(path), os.path.getsize(path) // 2, b"\x5a\xa5\x5a")


def never_answer(path, _):
    os.remove(path)
    os.mkfifo(path)


@pytest.mark.parametrize("harm", [tear, flip, lambda path, other: os.replace(other, path), never_answer])
def test_a_bad_file_costs_a_recompute(start, on_disk, harm):
    expected = fill(start, on_disk)
    entries = files(on_disk)
    for path, other in zip(entries[::4], entries[1::4], strict=False):
        harm(path, other)
    cluster = start(TINY, [on_disk])
    answer, cached = cluster.answer_from_cache(REQUEST)
    assert answer == expected and cached < 496 and cluster.settle()[0]["restarts"] == 0
    cluster.ask("down")


def test_it_stays_within_its_size_and_keeps_what_is_newest(start, on_disk):
    os.makedirs(emptied := f"{on_disk['disk_cache_dir']}/bulkhead-{os.getuid()}-v1", 0o700)
    os.makedirs(emptied := f"{emptied}/old-weights/00")
    cluster = start(TINY, [on_disk | {"disk_cache_size": "4MB", "kv_tokens": 512}])
    requests = [probe(500, 1, seed) for seed in range(20)]
    answers = [cluster.answer_from_cache(request)[0] for request in requests]
    cluster.ask("restart", "both-0", "--yes")
    assert 2e6 < sum(map(os.path.getsize, files(on_disk))) <= 4.4e6 and not os.path.exists(emptied)
    assert [cluster.answer_from_cache(requests[it]) for it in (-1, 0)] == [(answers[-1], 496), (answers[0], 0)]


def test_a_full_disk_is_logged_and_harms_nothing(start, on_disk, tiny):
    folder = on_disk["disk_cache_dir"]
    os.mkdir(folder)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200k", "none", folder], capture_output=True).returncode:
        pytest.skip("it takes root to mount a small disk")
    try:
        cluster = start(TINY, [on_disk])
        assert cluster.answer_from_cache(REQUEST)[0] == tiny.answer(REQUEST)
        wait_for(lambda: "No space left" in cluster.log())
        cluster.restart(0, 0)
        answer, cached = cluster.answer_from_cache(REQUEST)
        assert answer == tiny.answer(REQUEST) and cached < 496
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_on_cards(on_twin, on_disk):
    request = probe(40, 3)
    cluster = on_twin(TINY, [CARD | on_disk], model=UNTUNED).start()
    expected, _ = cluster.answer_from_cache(request)
    cluster.ask("restart", "both-0", "--yes")
    assert cluster.answer_from_cache(request) == (expected, 32)
