import pytest

from api_contract import breaks, is_compatible, recorded, surface


def test_the_public_api_is_the_recorded_one():
    promised, current = recorded(), surface()
    assert breaks(promised, current) == []
    assert current == promised, "Record the additions: python tests/api_contract.py"


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("(a, b=1, d=2, *, c=None, e=3)", True),
        ("(a=0, b=1, c=None)", True),
        ("(a, b=2, *, c=None)", False),
        ("(a, *, b=1, c=None)", False),
        ("(x, b=1, *, c=None)", False),
        ("(a, b=1)", False),
        ("(a, b=1, *, c=None, d)", False),
        ("(a, b=1, *, c=None) async", False),
        ("", False),
    ],
)
def test_what_counts_as_a_break(new, compatible):
    assert is_compatible("(a, b=1, *, c=None)", new) is compatible
