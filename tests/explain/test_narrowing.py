"""The search itself, on a test that needs no converter."""

from hypothesis import given
from hypothesis import strategies as st

from converter_tests.explain.part import CallTree, Part
from converter_tests.explain.search.narrowing import Effort, narrow

OPERATORS = tuple("abcdefghijk")
TREE = CallTree(
    Part(),
    (
        CallTree(Part("body"), tuple(CallTree(Part(f"body.{number}")) for number in range(5))),
        CallTree(Part("head")),
    ),
)


def narrowed(module, faulty, is_rare=False):
    def first_failing(parts, effort):
        holding = (part for part in parts if f"{module}.".startswith(f"{part.module}."))
        failing = (part for part in holding if faulty <= set(part.nodes or OPERATORS))
        return None if is_rare and effort is Effort.ONCE else next(failing, None)

    return list(narrow(TREE, first_failing, lambda part: OPERATORS))


@given(
    st.sampled_from(["body.0", "body.4", "body", "head"]),
    st.sets(st.sampled_from(OPERATORS), min_size=1, max_size=4),
    st.booleans(),
)
def test_it_ends_at_just_the_operators_that_the_fault_needs(module, faulty, is_rare):
    assert narrowed(module, faulty, is_rare)[-1] == Part(module, nodes=tuple(sorted(faulty)))


def test_it_yields_nothing_where_only_the_whole_fails():
    assert narrowed("", set(OPERATORS)) == []
