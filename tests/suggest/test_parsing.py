"""Whatever is written as a constraint or a space gives runs, or an error that quotes it."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from covary import Campaign

NAMES = ["a", "B", "`a`", "flow rate", "cost", "_0", "`", "True", "é"]
WORDS = [*NAMES, "0", "1", "2.5", "1e60", "1e308", "1e-320", "1_0", "5j", "5%", "1,5"]
SIGNS = [*"+-*/=<≤(, ", "<=", ">=", "==", "!=", "**", "and", ""]
NUMBERS = st.sampled_from([0, 1, -1, 0.1, 100, 1e60, 1e299, 1e-60, 5e-324, float("nan"), "1", None])


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(SIGNS), st.sampled_from(WORDS)), max_size=3))
@example([("<=", "`a`"), ("and", "`a`")])
@example([("=", "1e308")])
def test_any_constraint_is_met_or_refused(rest):
    text = "a" + "".join(sign + word for sign, word in rest)
    space = {"a": (0, 10), "b": {"min": 0, "max": 9, "step": 1}, "flow rate": [1, 2, 5]}
    try:
        campaign = Campaign(space, {"y": "max"}, constraints=text)
    except ValueError as error:
        assert text in str(error)
    else:
        assert campaign.space.holds(campaign.choose(1)).all()


def test_a_quoted_name_does_not_join_the_number_before_it():
    with pytest.raises(ValueError, match="write it like"):
        Campaign({"a": (0, 10), "b": (0, 10)}, constraints="2`a` + b <= 25")


@settings(max_examples=100)
@given(
    st.lists(NUMBERS, max_size=4)
    | st.fixed_dictionaries(
        {"min": NUMBERS, "max": NUMBERS}, optional={"step": NUMBERS, "log": st.booleans()}
    )
)
def test_any_variable_gives_runs_in_its_range_or_is_refused(variable):
    try:
        campaign = Campaign({"dose": variable, "b": (0, 1)})
    except ValueError as error:
        assert "'dose'" in str(error)
    else:
        campaign.tell(campaign.ask(3), [1.0, 2.0, 4.0])
        assert campaign.space.holds(campaign.choose(1)).all()
