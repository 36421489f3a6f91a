#!/usr/bin/env python3
"""Draws the tables of peers in docs/performance.md as docs/speed.svg. It needs matplotlib."""

import re

from matplotlib.figure import Figure

from harness.cluster import ROOT

SERVERS = ("Bulkhead", "ik_llama.cpp", "vLLM")
BAR = 0.8 / len(SERVERS)

Row = dict[str, str]


def tables(page: str) -> dict[str, list[Row]]:
    """Those with a column for each server, by their first heading."""
    found = {}
    for text in re.findall(r"(?m)(?:^\|.*\n)+", page):
        headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines())
        if set(SERVERS) <= set(headings):
            found[headings[0]] = [dict(zip(headings, row, strict=True)) for row in rows]
    return found


def number(cell: str) -> float:
    return float(cell.replace(",", "").rstrip("%") or "nan")


def main() -> None:
    measured = tables((ROOT / "docs/performance.md").read_text())
    figure = Figure(figsize=(9, 2.7 * -(-len(measured) // 2)), layout="constrained")
    for place, (title, rows) in enumerate(measured.items(), start=1):
        axes = figure.add_subplot(-(-len(measured) // 2), 2, place)
        for index, server in enumerate(SERVERS):
            shares = [100 * number(row[server]) / number(row["ceiling"]) for row in rows]
            axes.bar([at + (index - 1) * BAR for at in range(len(rows))], shares, BAR, label=server)
        axes.set(title=title, ylabel="% of the ceiling", ylim=(0, 105))
        axes.set_xticks(range(len(rows)), [row[title] for row in rows])
        axes.grid(axis="y", alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(SERVERS))
    figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
