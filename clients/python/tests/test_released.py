"""A program written against a release of this package keeps working."""

from pathlib import Path

import griffe
import pytest
from public_names import breaks, describe, today

RELEASES = Path(__file__).parents[3] / "tests/tests/released"


def test_every_released_name_is_kept():
    lists, now = sorted(RELEASES.glob("*/python.txt")), today()
    assert lists
    for frozen in lists:
        assert breaks(set(frozen.read_text().splitlines()), now) == [], f"this breaks what {frozen} promises"


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("def run(a, b=1, c=2, *, d=3): ...\ndef more(x): ...", None),
        ("def run(a=0, b=1): ...", None),
        ("def start(a, b=1): ...", "gone: m.run"),
        ("def run(a): ...", "gone: m.run: takes b="),
        ("def run(a, *, b=1): ...", "gone: m.run: takes b in place 2"),
        ("def run(a, b): ...", "new: m.run: requires b"),
        ("def run(a, b=1, *, c): ...", "new: m.run: requires c"),
        ("async def run(a, b=1): ...", "gone: m.run: is callable"),
    ],
)
def test_what_counts_as_a_break(source, found):
    def names(code):
        with griffe.temporary_visited_module(code) as module:
            return set(describe("m", module))

    listed = breaks(names("def run(a, b=1): ..."), names(source))
    assert found in listed if found else listed == []
