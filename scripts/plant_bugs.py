#!/usr/bin/env python3
"""Shows that tests can fail: plants each of these bugs in a copy of the code, and runs what should catch it.

usage: plant_bugs.py [policy | models | --check]

With `--check`, which is what CI has time for, it only makes sure that each bug can still be planted.
"""

import re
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


POLICY_BUGS = [
    Bug("A closed hand-off still takes chunks", "rank/inbox.rs", "self.open.remove(&attempt);", ""),
    Bug(
        "A hand-off commits when one rank has its pages",
        "kv/import.rs",
        "received.len() == context.config.ranks_in_a_pool()",
        "true",
    ),
    Bug("Pages are reused while a step still writes them", "scheduler/pool.rs", "step.retired.push(", "drop("),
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
        "done.len() == config.ranks_in_a_pool()",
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
# transformers' answers must tell each from the right code.
MODEL_BUGS = [
    Bug("Qwen3.5's norms are not 1 + w", "families/qwen3_5.rs", "norm_offset = 1.0", "norm_offset = 0.0"),
    Bug(
        "DeltaNet's norm is 1 + w",
        "decoder/recurrent.rs",
        "norm[column % norm.len()]",
        "1.0 + norm[column % norm.len()]",
    ),
    Bug("gpt-oss's gates and ups are apart", "families/gpt_oss.rs", "gates_and_ups: true", "gates_and_ups: false"),
    Bug("YaRN is always truncated", "rope.rs", '"truncate")?.unwrap_or(true)', '"truncate")?.unwrap_or(true) | true'),
    Bug(
        "Gemma 4's global values have their own projection",
        "families/gemma4.rs",
        "Attention { values_are_keys, ..",
        "Attention { ..",
    ),
    Bug("DeepSeek-V3's mscale is not squared", "families/deepseek_v3.rs", ".powi(2)", ""),
    Bug(
        "GLM's shared layers read everything",
        "families/deepseek_v3.rs",
        "Selection::Earlier { most: indexer.most }",
        "Selection::All",
    ),
    Bug(
        "MiniMax's norms are left out",
        "families/minimax_m2.rs",
        "HeadNorms::AcrossHeads { query_heads: plain.query_heads }",
        "HeadNorms::None",
    ),
    Bug("A window is a token too long", "decoder/plain.rs", "Ok(Some(tokens))", "Ok(Some(tokens + 1))"),
    Bug(
        "V4.1 normalises its queries' heads",
        "deepseek_v4/attention.rs",
        "shape.version == Version::V4",
        "Version::V4 != Version::V41",
    ),
    Bug(
        "V4.1 ignores its shortlist",
        "deepseek_v4/entries.rs",
        "Shortlist::Use { blocks, block_entries }",
        "Shortlist::None",
    ),
    Bug("V4.1's classes are not the tokenizer's", "deepseek_v4/engram/shape.rs", "self.classes = classes;", ""),
]


def sweep(workspace: Path) -> tuple[str, str] | None:
    """The first seed that fails and what its check said, if one does."""
    build = ["cargo", "build", "--quiet", "--release", "--package", "bulkhead-simulation", "--example", "sweep"]
    subprocess.run([*build, "--target-dir", "target"], cwd=workspace, check=True, capture_output=True)
    program = workspace / "target/release/examples/sweep"
    run = subprocess.run([program, "0", str(SEEDS)], capture_output=True, text=True, check=False)
    return (run.stdout.split()[1], run.stderr.strip().splitlines()[1]) if run.returncode else None


def compare(workspace: Path) -> tuple[str, str] | None:
    """The first small checkpoint that fails and its error, if one does."""
    test = ["cargo", "test", "--quiet", "--package", "bulkhead-models", "--test", "exact", "--target-dir", "target"]
    subprocess.run([*test, "--no-run"], cwd=workspace, check=True, capture_output=True)
    run = subprocess.run([*test, "every_architecture"], cwd=workspace, capture_output=True, text=True, check=False)
    errors = [
        (model, error) for model, error in re.findall(r'\("(\w+)", ([^)]+)\)', run.stdout) if float(error) >= 1e-3
    ]
    refusal = re.findall(r"reference/(\w+)\s+Caused by:\s+(.*)", run.stdout)
    return next(iter(errors + refusal), ("", "it panics")) if run.returncode else None


SUITES = {"policy": ("runtime/core/src", POLICY_BUGS, sweep), "models": ("workers/models/src", MODEL_BUGS, compare)}


def main() -> int:
    for source_folder, bugs, _ in SUITES.values():
        for bug in bugs:
            if (ROOT / source_folder / bug.file).read_text().count(bug.right) != 1:
                sys.exit(f"{bug.file} does not have `{bug.right}` exactly once; update this script")
    if sys.argv[1:] == ["--check"]:
        return 0
    missed = 0
    print("| bug | first seed or model that fails | the check says |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        workspace = Path(folder) / "workspace"
        shutil.copytree(ROOT, workspace, ignore=shutil.ignore_patterns("target", ".*"))
        for source_folder, bugs, catch in (SUITES[name] for name in sys.argv[1:] or SUITES):
            for bug in bugs:
                path = workspace / source_folder / bug.file
                source = path.read_text()
                path.write_text(source.replace(bug.right, bug.wrong))
                caught = catch(workspace)
                path.write_text(source)
                missed += caught is None
                first, says = caught or ("none", "NOT CAUGHT")
                print(f"| {bug.what} | {first} | {says} |", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
