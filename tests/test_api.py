"""The public API is as recorded, and still offers all that was released."""

import inspect
import re

import pytest

from tools import record_api

RELEASED = record_api.FILE.with_name("api-released.txt")


def by_name(lines):
    """What follows each name: a signature, ` = value`, or nothing."""
    return dict(re.fullmatch(r"([\w.]+)(.*)", line).groups() for line in lines)


def parameters(signature):
    return list(inspect.signature(eval(f"lambda {signature[1:-1]}: None")).parameters.values())


def positional(parameters):
    return [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]


def is_compatible(released, current):
    """Whether they are equal, but for new optional parameters that displace no old one."""
    if released == current:
        return True
    if not (released.startswith("(") and current.startswith("(")):
        return False
    old, new = parameters(released), parameters(current)
    added = [p for p in new if p not in old]
    return (
        all(p in new for p in old)
        and positional(new)[: len(positional(old))] == positional(old)
        and all(
            p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in added
        )
    )


def test_the_public_api_is_as_recorded():
    assert list(record_api.lines()) == record_api.FILE.read_text().splitlines()


def test_all_that_was_released_is_still_offered():
    released, current = by_name(RELEASED.read_text().splitlines()), by_name(record_api.lines())
    assert released["mlx_optim.AdamW.DEFAULT_WEIGHT_DECAY"] == " = 0.01"
    assert released["mlx_optim.AdamWBuilder.weight_decay"] == "(weight_decay)"
    assert released.keys() - current.keys() == set()
    assert [
        f"{name}{was} became {current[name]}"
        for name, was in released.items()
        if not is_compatible(was, current[name])
    ] == []


@pytest.mark.parametrize(
    ("released", "current", "compatible"),
    [
        ("(a, b=1)", "(a, b=1, c=2)", True),
        ("(a, *, b=1)", "(a, c=2, *, d=3, b=1, **rest)", True),
        ("(a)", "(a, b)", False),
        ("(a)", "(a, *, b)", False),
        ("(a)", "(b)", False),
        ("(a, b=1)", "(a)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, c=2, b=1)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b)", "(b, a)", False),
        ("(a, *rest)", "(a, b=1, *rest)", False),
        ("()", "", False),
        (" = 0.9", " = 0.99", False),
    ],
)
def test_only_new_optional_parameters_are_compatible(released, current, compatible):
    assert is_compatible(released, current) == compatible
