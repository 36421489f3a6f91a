#!/usr/bin/env python3
"""Shows that the simulator catches bugs: plants each of these in a copy of the policy, and sweeps seeds over it.

With `--check`, which is what CI has time for, it only makes sure that each bug can still be planted.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SEEDS = 20_000


class Bug(NamedTuple):
    what: str
    file: str
    right: str
    wrong: str


BUGS = [
    Bug("A closed hand-off still takes chunks", "rank/inbox.rs", "self.open.remove(&attempt);", ""),
    Bug(
        "A hand-off commits when one rank has its pages",
        "kv/import.rs",
        "received.len() == context.config.shards.len()",
        "true",
    ),
    Bug("Pages are reused while a step still writes them", "scheduler/mod.rs", "step.retired.push(", "drop("),
    Bug("A repeated output is passed on", "router/reports.rs", "output.position < known", "false"),
    Bug(
        "An aborted hand-off keeps its pages",
        "kv/mod.rs",
        "self.effects.push(Effect::Release(pages));",
        "std::mem::forget(pages);",
    ),
    Bug(
        "A page is served from the host before every rank has copied it",
        "kv/mod.rs",
        "done.len() == config.shards.len()",
        "true",
    ),
    Bug(
        "An evicted page stays in the tree",
        "kv/page_pool/mod.rs",
        "|node| self.tree.change(node, |copies| copies.device = None)",
        "drop",
    ),
    Bug(
        "A state checkpoint is used though a page of it is gone",
        "kv/page_pool/mod.rs",
        "state(*last).any(|node| node.is_none())",
        "state_pages > 0 && state(*last).all(|node| node.is_none())",
    ),
    Bug("A lost dispatch is never noticed", "router/mod.rs", "now - sub_request.heard_at > SILENCE", "false"),
    Bug(
        "A rank that answers is never taken for hung",
        "supervision/watchdog.rs",
        "self.answered_at - self.moved_at > limit",
        "false",
    ),
]


def sweep(workspace: Path) -> tuple[str, str] | None:
    """The first seed that fails and what its check said, if one does."""
    build = ["cargo", "build", "--quiet", "--release", "--package", "bulkhead-simulation", "--example", "sweep"]
    subprocess.run([*build, "--target-dir", "target"], cwd=workspace, check=True, capture_output=True)
    program = workspace / "target/release/examples/sweep"
    run = subprocess.run([program, "0", str(SEEDS)], capture_output=True, text=True, check=False)
    return (run.stdout.split()[1], run.stderr.strip().splitlines()[1]) if run.returncode else None


def main() -> int:
    for bug in BUGS:
        if (ROOT / "runtime/core/src" / bug.file).read_text().count(bug.right) != 1:
            sys.exit(f"{bug.file} does not have `{bug.right}` exactly once; update this script")
    if sys.argv[1:] == ["--check"]:
        return 0
    missed = 0
    print("| bug | first seed that fails | the check says |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        workspace = Path(folder) / "workspace"
        shutil.copytree(ROOT, workspace, ignore=shutil.ignore_patterns("target", ".*"))
        for bug in BUGS:
            path = workspace / "runtime/core/src" / bug.file
            source = path.read_text()
            path.write_text(source.replace(bug.right, bug.wrong))
            caught = sweep(workspace)
            path.write_text(source)
            missed += caught is None
            seed, says = caught or ("none", "NOT CAUGHT")
            print(f"| {bug.what} | {seed} | {says} |", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
