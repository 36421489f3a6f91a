"""Keeps CI within its time."""

from collections.abc import Iterable
from typing import Any

import pytest


def usually(cases: Iterable[str], in_ci: str) -> list[Any]:
    """The others run with `pytest -m exhaustive`."""
    return [pytest.param(case, marks=() if case in in_ci.split() else pytest.mark.exhaustive) for case in cases]
