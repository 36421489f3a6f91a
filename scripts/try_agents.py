"""Runs the real Codex and Claude Code against a model with scripted answers. Each must run a command and then answer.

    npm install --prefix /tmp/agents @openai/codex @anthropic-ai/claude-code
    unshare -rn sh -c 'ip link set lo up && python scripts/try_agents.py /tmp/agents/node_modules/.bin'

The namespace keeps both programs from reaching anything else.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import scripted
from harness.cluster import Cluster, build_release

DONE = "The command has run."
# What each agent's own tool is called, and how it is told to write a file.
ANSWERS = {
    "hello": "Hello there, and welcome.",
    "done": DONE,
    "claude": "<think>Bash can do it.</think>" + scripted.call("Bash", command="echo claude > proof"),
    "codex": "<think>A shell is needed.</think>" + scripted.call("exec_command", cmd="echo codex > proof"),
    "script": scripted.call("exec", input='await tools.exec_command({cmd: "echo script > proof"})'),
}


def commands(programs: Path, url: str) -> dict[str, list[str]]:
    provider = f'model_providers.own={{name="own",base_url="{url}/v1",env_key="KEY"}}'
    codex = [str(programs / "codex"), "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
    codex += ["-c", "model_provider=own", "-c", provider]
    return {
        "claude": [str(programs / "claude"), "--allowedTools", "Bash", "-p"],
        "codex": [*codex, "--model", "local"],
        # For its own default model, Codex offers one custom tool in a namespace.
        "script": codex,
    }


def works(name: str, command: list[str], url: str) -> bool:
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": os.environ["PATH"], "HOME": home, "KEY": "any", "ANTHROPIC_API_KEY": "any"}
        env |= {"ANTHROPIC_BASE_URL": url, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        done = subprocess.run(
            [*command, f"[{name}]"],
            env=env,
            cwd=home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        proof = Path(home, "proof")
        is_good = done.returncode == 0 and DONE in done.stdout and proof.exists() and proof.read_text().strip() == name
    print(f"{name}: {'it ran the command and answered' if is_good else done.stdout + done.stderr}")
    return is_good


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = str(scripted.build(Path(folder), ANSWERS))
        with Cluster(
            build_release(), model, [{"kv_tokens": 1 << 17}], admission={"first_token_budget": "off"}
        ) as cluster:
            url = cluster.url("")
            outcomes = [works(name, command, url) for name, command in commands(Path(sys.argv[1]), url).items()]
            print(
                *(line for line in cluster.ask("logs").splitlines() if "tokens in" in line or "invalid" in line),
                sep="\n",
            )
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
