#!/usr/bin/env python3
"""Times the host's share of a decode step for Llama-8B's shape, on the twin with a driver that does nothing."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from gpu_run import LLAMA_8B
from harness import twin
from harness.cluster import ROOT, TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    streams = parser.parse_args().streams
    subprocess.run(
        ["cargo", "build", "--release", "--quiet", "--workspace", "--bins", "--example=host_time"], cwd=ROOT, check=True
    )
    with tempfile.TemporaryDirectory() as name:
        twin.build(folder := Path(name))
        (folder / "config.json").write_text(json.dumps(LLAMA_8B))
        env = os.environ | twin.environment(folder, folder) | {"TWIN_IDLE": "1", "TWIN_MULTIPROCESSORS": "132"}
        command = [str(TARGET / "release/examples/host_time"), name, str(streams)]
        subprocess.run(command, env=env | {"TMPDIR": name}, check=True)


if __name__ == "__main__":
    main()
