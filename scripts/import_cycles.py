#!/usr/bin/env python3
"""Fails if Rust files of one folder import each other in a circle. A module and its own children may."""

import graphlib
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
Module = tuple[str, ...]


def module_of(file: Path, source_root: Path) -> Module:
    parts = file.relative_to(source_root).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts


def expand(tree: str) -> Iterator[list[str]]:
    """The paths of a `use` tree, such as `a::{b, c::d}`."""
    prefix, brace, rest = tree.partition("{")
    head = re.findall(r"\w+", prefix.split(" as ")[0])
    if not brace:
        yield head
        return
    depth = 0
    start = 0
    for index, letter in enumerate(rest):
        depth += (letter == "{") - (letter == "}")
        if depth < 0 or (depth == 0 and letter == ","):
            yield from (head + path for path in expand(rest[start:index]) if path)
            start = index + 1


def code_of(file: Path) -> str:
    return re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0])


def absolute(path: list[str], module: Module) -> Module:
    if path[0] == "crate":
        return tuple(path[1:])
    ups = path.count("super")
    return (*module[: len(module) - ups], *path[ups:])


def imports(source_root: Path) -> dict[Module, set[Module]]:
    """For each module, the paths that it names. A name that a parent passes on is followed to where it is defined."""
    files = {module_of(file, source_root): code_of(file) for file in source_root.rglob("*.rs")}
    passed_on: dict[Module, Module] = {}
    named: dict[Module, set[Module]] = defaultdict(set)
    for module, code in files.items():
        for tree in re.findall(r"\buse ([^;]+);", code):
            for path in expand(tree):
                if path[0] in ("crate", "super") or (*module, path[0]) in files:
                    passed_on[(*module, path[-1])] = absolute(path, module)
                    named[module].add(absolute(path, module))
            for name, alias in re.findall(r"(\w+) as (\w+)", tree):
                if (*module, name) in passed_on:
                    passed_on[(*module, alias)] = passed_on.pop((*module, name))
        for inline in re.findall(r"(?<!use )\b(?:crate|super)(?:::\w+)+", code):
            named[module].add(absolute(inline.split("::"), module))

    def follow(path: Module) -> Module:
        length = next((it for it in range(len(path) + 1) if passed_on.get(path[:it], path[:it]) != path[:it]), None)
        return path if length is None or path[:length] in files else follow(passed_on[path[:length]] + path[length:])

    def owner(path: Module) -> Module:
        return next(path[:length] for length in range(len(path), -1, -1) if path[:length] in files)

    return {module: {owner(follow(path)) for path in paths} for module, paths in named.items()}


def circles(source_root: Path) -> Iterator[str]:
    folders: dict[Module, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for module, targets in imports(source_root).items():
        for target in targets:
            parted = next((at for at, pair in enumerate(zip(module, target, strict=False)) if len(set(pair)) > 1), None)
            if parted is not None:
                folders[module[:parted]][module[parted]].add(target[parted])
    for folder, graph in folders.items():
        while True:
            try:
                graphlib.TopologicalSorter(graph).prepare()
                break
            except graphlib.CycleError as error:
                circle = error.args[1][::-1]
                graph[circle[0]].remove(circle[1])
                yield f"{source_root.joinpath(*folder).relative_to(ROOT)}: {' -> '.join(circle)}"


def main() -> None:
    manifests = subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard", "*/Cargo.toml"], cwd=ROOT, text=True
    ).split()
    if found := [circle for manifest in manifests for circle in circles((ROOT / manifest).with_name("src"))]:
        sys.exit("\n".join(["These files import each other in a circle:", *found]))


if __name__ == "__main__":
    main()
