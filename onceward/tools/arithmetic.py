"""`calculator`: decimal arithmetic on a parsed expression. Nothing is ever evaluated as code."""

import ast
import decimal
import math
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any

from pydantic import Field

from onceward.core.errors import ToolError
from onceward.toolkit.definition import tool

MAX_DIGITS = 1000
SHOWN_DIGITS = 30
TRUSTED_DIGITS = 40
FLOAT_DIGITS = 15
MAX_OPERATIONS = 500
_TRAPS = [decimal.Overflow, decimal.Underflow, decimal.InvalidOperation, decimal.DivisionByZero]
_EXACT = decimal.Context(MAX_DIGITS + 50, Emax=MAX_DIGITS, Emin=-MAX_DIGITS, traps=_TRAPS)

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_SPELLINGS = str.maketrans(
    {"^": "**", "\xd7": "*", "\xb7": "*", "\xf7": "/", "\u2212": "-", "\u03c0": "pi", "$": ""}
)
# `7 % 3` and `7 % -3` are remainders; `15% * 2` and `15% - 2` are percentages.
_PERCENT = re.compile(rf"({_NUMBER})\s*%(?=\s*(?:$|[*/),+]|-\s|-{_NUMBER}%))")
# Is `200 + 10%` 220 or 200.1? Is `7%-3` a remainder? With `1 + 10%` both readings agree.
_AMBIGUOUS_PERCENT = re.compile(
    rf"(?:[\d.]\d|[02-9)]|\.1)\s*[+-]\s*{_NUMBER}\s*%\s*(?:$|[),+]|-\s)|\d%-(?![\d.]+%)\S"
)
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")


def _snapped(value: Decimal) -> Decimal:
    """Drop rounding noise before it decides anything, or floor(10/3*3) would be 9."""
    if not decimal.getcontext().flags[decimal.Inexact]:
        return value
    return decimal.Context(max(TRUSTED_DIGITS, value.adjusted() + 10)).plus(value)


def _add(a: Decimal, b: Decimal) -> Decimal:
    return Decimal(0) if _snapped(a) == -_snapped(b) else a + b


def _floor_divide(a: Decimal, b: Decimal) -> Decimal:
    return _snapped(a / b).to_integral_value(decimal.ROUND_FLOOR)


def _roughly(function: Callable[..., Decimal]) -> Callable[..., Decimal]:
    """Roots and logarithms to a thousand digits would be slow."""

    def apply(*values: Decimal) -> Decimal:
        with decimal.localcontext(prec=SHOWN_DIGITS + 20) as rough:
            result = function(*(+value for value in values))
        decimal.getcontext().flags[decimal.Inexact] |= rough.flags[decimal.Inexact]
        return result

    return apply


def _power(base: Decimal, exponent: Decimal) -> Decimal:
    if exponent != exponent.to_integral_value():
        return _roughly(operator.pow)(base, exponent)
    return base**exponent if exponent else Decimal(1)


def _round(value: Decimal, places: Decimal = Decimal(0)) -> Decimal:
    return _snapped(value).quantize(Decimal(1).scaleb(-places), decimal.ROUND_HALF_UP)


@_roughly
def _log(value: Decimal, base: Decimal | None = None) -> Decimal:
    return value.ln() if base is None else value.ln() / base.ln()


def _in_floats(function: Callable[..., float]) -> Callable[..., Decimal]:
    def apply(*values: Decimal) -> Decimal:
        if periodic := function in (math.sin, math.cos, math.tan) and abs(values[0]) > 1:
            if abs(values[0]) > 10**20:
                raise OverflowError
            values = (values[0] % (2 * _CONSTANTS["pi"]), *values[1:])
        result = function(*map(float, values))
        if abs(result) > 1e15 and function is math.tan:
            raise ValueError("undefined")
        noise = periodic and abs(result) < 1e-15  # Or sin(pi) would be 1.2e-16.
        return Decimal(0) if noise else Decimal(f"{result:.{FLOAT_DIGITS}g}")

    return apply


def _in_integers(function: Callable[..., int], limit: int | None = None) -> Callable[..., Decimal]:
    def apply(*values: Decimal) -> Decimal:
        if any(value != int(value) for value in values):
            raise ValueError("whole numbers only")
        if limit and max(values) > limit:
            raise OverflowError
        return +Decimal(function(*map(int, values)))

    return apply


_OPERATORS: dict[type[ast.AST], Callable[..., Decimal]] = {
    ast.Add: _add,
    ast.Sub: lambda a, b: _add(a, -b),
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: _floor_divide,
    ast.Mod: lambda a, b: _add(a, -b * _floor_divide(a, b)),
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_TRIGONOMETRY = "sin cos tan asin acos atan atan2 sinh cosh tanh hypot degrees"
_CONSTANTS = {
    "pi": Decimal("3.14159265358979323846264338327950288419716939937510"),
    "e": Decimal(1).exp(decimal.Context(SHOWN_DIGITS + 20)),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _in_floats(getattr(math, name)) for name in _TRIGONOMETRY.split()},
    "radians": lambda value: value * _CONSTANTS["pi"] / 180,
    "sqrt": _roughly(Decimal.sqrt),
    "exp": _roughly(Decimal.exp),
    "ln": _roughly(Decimal.ln),
    "log": _log,
    "log10": _roughly(Decimal.log10),
    "log2": lambda value: _log(value, Decimal(2)),
    "pow": _power,
    "abs": abs,
    "round": _round,
    "floor": lambda value: math.floor(_snapped(value)),
    "ceil": lambda value: math.ceil(_snapped(value)),
    "min": lambda *values: min(values),
    "max": lambda *values: max(values),
    "sum": lambda *values: sum(values),
    "factorial": _in_integers(math.factorial, 1000),
    "comb": _in_integers(math.comb, 3000),
    "gcd": _in_integers(math.gcd),
}


def _as_python(expression: str) -> str:
    text = " ".join(expression.lower().translate(_SPELLINGS).split()).removesuffix("=")
    text = re.sub(r"\b(?:math|np|numpy)\.", "", text).replace(" of ", " * ").replace(" mod ", " % ")
    if not re.search(r"[a-z]\w*\(|\[", text):  # Inside a call, a comma separates arguments.
        text = _GROUPED.sub(lambda number: number[0].replace(",", ""), text)
    elif _GROUPED.search(text):
        raise ToolError("Ambiguous comma. Drop thousands separators, or put a space after commas.")
    if _AMBIGUOUS_PERCENT.search(text):
        raise ToolError("Ambiguous percentage. Write 200 + 10% as 200 * (1 + 10/100).")
    text = re.sub(r"(?<![\w.])(\d+)!(?![!=])", r"factorial(\1)", text)
    return _PERCENT.sub(r"(\1/100)", text)


def _value(node: ast.AST, source: str) -> Decimal:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            written = source.encode()[node.col_offset : node.end_col_offset].decode()
            return +Decimal(number if isinstance(number, int) else written)
        case ast.Name(id=name) if name in _CONSTANTS:
            decimal.getcontext().flags[decimal.Inexact] = True
            return _CONSTANTS[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand, source))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left, source), _value(right, source))
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
            items = args[0].elts if len(args) == 1 and isinstance(args[0], ast.List) else args
            return Decimal(_FUNCTIONS[name](*(_value(item, source) for item in items)))
    raise ToolError(f"Only numbers, + - * / // % ^, pi, e and these work: {', '.join(_FUNCTIONS)}.")


def _written(value: Decimal, rounded: bool) -> str:
    whole = value == value.to_integral_value()
    if rounded and not (whole and value.adjusted() < SHOWN_DIGITS):
        value = decimal.Context(SHOWN_DIGITS).plus(value)
        if not -20 < value.adjusted() < SHOWN_DIGITS:
            return f"{value.normalize():e}"
    return f"{value.normalize() + 0:f}"


@tool(effect="read")
def calculator(expression: Annotated[str, Field(max_length=2000)]) -> str:
    """Work out an arithmetic expression exactly, such as 2^10, sqrt(2) or 15% * 340."""
    source = _as_python(expression)
    try:
        tree = ast.parse(source, mode="eval")
        if sum(isinstance(node, ast.BinOp | ast.Call) for node in ast.walk(tree)) > MAX_OPERATIONS:
            raise RecursionError
        with decimal.localcontext(_EXACT) as context:
            value = _value(tree.body, source)
            if not value.is_finite():
                raise ValueError("undefined")
            return _written(value, context.flags[decimal.Inexact])
    except SyntaxError:
        raise ToolError(
            "That is not an arithmetic expression. Write it like 2 * (3 + 4)."
        ) from None
    except (RecursionError, MemoryError):
        raise ToolError("The expression is too long or too deeply nested.") from None
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except (decimal.Overflow, decimal.Underflow, OverflowError):
        raise ToolError(
            f"A number is too large or too small: the limit is {MAX_DIGITS} digits."
        ) from None
    except (ArithmeticError, ValueError, TypeError):
        raise ToolError("The result is undefined, or a function got the wrong arguments.") from None
