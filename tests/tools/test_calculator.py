import math

import pytest

from onceward import ToolError
from onceward.tools import calculator


@pytest.mark.parametrize(
    "expression, value",
    {
        "1234 * 5678": "7006652",
        "2^10": "1024",
        "-2^2": "-4",
        "2 * 3^2": "18",
        "0.1 + 0.2": "0.3",
        "15% * 340000000": "51000000",
        "15% of 200": "30",
        "200 * 15%": "30",
        "200 * (1 + 10/100)": "220",
        "200*15%+10": "40",
        "10%+5%": "0.15",
        "100*(1+5%-2%)": "103",
        "100 * (1 + 5%)": "105",
        "floor(10/3*3)": "10",
        "floor(1000^(1/3))": "10",
        "ceil(log(243, 3))": "5",
        "100/3*3 % 100": "0",
        "sqrt(2)^2 - 2": "0",
        "(10^60 + 1) // 1 - 10^60": "1",
        "sin(100*pi)": "0",
        "7 % 3": "1",
        "7%3": "1",
        "-7 % 3": "2",
        "7 % -3": "-2",
        "-7 // 2": "-4",
        "math.sqrt(2)": "1.41421356237309504880168872421",
        "sqrt(2)^2": "2",
        "1/3*3": "1",
        "8^(1/3)": "2",
        "$1,234,567.50 \xd7 2": "2469135",
        "max(1, 200)": "200",
        "round(2.675, 2)": "2.68",
        "log(8, 2)": "3",
        "sin(pi)": "0",
        "cos(radians(60))": "0.5",
        "5!": "120",
        "1e3 / 8 =": "125",
        "2**200": str(2**200),
        "factorial(100)": str(math.factorial(100)),
    }.items(),
)
def test_value(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    "expression, cause",
    {
        "9**9**9": "too large",
        "factorial(10**9)": "too large",
        "1e999999999": "too large",
        "exp(10**9)": "too large",
        "1/0": "zero",
        "sqrt(-1)": "undefined",
        "log(0)": "undefined",
        "200 + 10%": "Ambiguous",
        "201+10%+5": "Ambiguous",
        "7%-3": "Ambiguous",
        "sqrt(1,000)": "Ambiguous",
        "__import__('os')": "Only numbers",
        "(1).real": "Only numbers",
        "'a' * 3": "Only numbers",
        "2 +": "not an arithmetic",
        "-" * 1900 + "1": "too long",
    }.items(),
    ids=lambda value: value[:20],
)
def test_refusal(expression, cause):
    with pytest.raises(ToolError, match=cause):
        calculator(expression)
