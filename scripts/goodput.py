#!/usr/bin/env python3
"""Plots goodput against offered load, with admission on and off, as docs/goodput.svg. It needs matplotlib."""

from matplotlib.figure import Figure

from harness.cluster import BOTH, ROOT, SMOLLM2, SPLIT, Cluster, build_release
from load import Load

OVERLOADS = (0.5, 1, 3, 10)
PATIENCE_S = 10
SERIES = [
    ("one group, 8 s budget", BOTH, "8s"),
    ("prefill and decode, 8 s budget", SPLIT, "8s"),
    ("admission off", BOTH, "off"),
]


def main() -> None:
    program = build_release()
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for label, groups, budget in SERIES:
        with Cluster(program, SMOLLM2, groups, admission={"first_token_budget": budget}) as cluster:
            load = Load(cluster.port)
            runs = []
            capacity = load.prefill()
            for overload in OVERLOADS:
                runs.append(load.incident(capacity, overload, PATIENCE_S))
                print(f"{label}, {overload} times {capacity:.0f} tokens/s:", runs[-1], flush=True)
                cluster.settle()
        axes.plot([run["offered"] for run in runs], [run["goodput"] for run in runs], marker="o", label=label)
    axes.set(xlabel="offered load, in multiples of the capacity", ylabel="goodput, as a share of the capacity")
    axes.set(xlim=0, ylim=(0, 1.1))
    axes.grid(alpha=0.3)
    axes.legend(loc="center right")
    figure.savefig(ROOT / "docs/goodput.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
