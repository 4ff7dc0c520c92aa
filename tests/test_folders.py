"""The folders under src/ depend one way, as the table in docs/design.md lists them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not (ROOT / "src").exists(), reason="needs the repository")


def test_a_folder_includes_only_those_listed_before_it():
    table = (ROOT / "docs/design.md").read_text().partition("\n## ")[0]
    order = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)
    assert sorted(order) == sorted(each.name for each in (ROOT / "src").iterdir())
    backwards = [
        f"{path.relative_to(ROOT)} includes {used}/"
        for place, folder in enumerate(order)
        for path in (ROOT / "src" / folder).rglob("*.*")
        for used in re.findall(r'^#include "(\w+)/', path.read_text(), re.MULTILINE)
        if used in order[place + 1 :]
    ]
    assert backwards == []
