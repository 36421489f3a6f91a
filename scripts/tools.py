#!/usr/bin/env python3
"""Fetches the outside programs that the tests run, into target/tools."""

from harness import tools

if __name__ == "__main__":
    tools.fetch_all()
