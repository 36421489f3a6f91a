#!/usr/bin/env python3
"""Runs a Jaeger on loopback, and prints the line for cluster.toml."""

import contextlib
import time

from harness import tools
from harness.jaeger import jaeger

if __name__ == "__main__":
    tools.fetch_all()
    with jaeger() as (endpoint, page), contextlib.suppress(KeyboardInterrupt):
        print(f'Jaeger is at {page}. Add this to cluster.toml:\n\n[telemetry]\notlp = "{endpoint}"', flush=True)
        while True:
            time.sleep(3600)
