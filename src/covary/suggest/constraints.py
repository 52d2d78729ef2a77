"""Reading constraints such as "a + 2 * b <= 100". The text is parsed, and never evaluated."""

import ast
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from covary.suggest.variables import USUAL_SIZES, is_of_usual_size

MOST_CHARACTERS = 10_000
_ONE = ""  # The key of a linear form's constant.
type Form = dict[str, float]
_SPELLINGS = {"≤": "<=", "≥": ">=", "−": "-", "×": "*"}


class Constraint(NamedTuple):
    """Σ weight · name ≤ bound; or = bound, if `equal`; or < bound, if `strict`."""

    text: str
    weights: dict[str, float]
    bound: float
    equal: bool
    strict: bool


def is_comparison(text: object) -> bool:
    return isinstance(text, str) and bool(re.search(r"\w.*[<>=≤≥].*\w", text[:MOST_CHARACTERS]))


def parsed(text: object, names: Sequence[str]) -> list[Constraint]:
    """The known `names` may have spaces, and any letter case. Others need backquotes for that."""
    if not isinstance(text, str) or len(text) > MOST_CHARACTERS:
        raise ValueError(f"a constraint must be text of up to {MOST_CHARACTERS:,} characters")
    spelling = {name.casefold(): name for name in names}
    known = [re.escape(n) for n in sorted(names, key=len, reverse=True) if not n.isdecimal()]
    words = rf"`[^`]+`|(?<![\w.])(?:{'|'.join([*known, r'[^\W\d]\w*'])})(?!\w)"
    found: list[str] = []

    def placeholder(match: re.Match[str]) -> str:
        word = match[0].strip("`")
        found.append(word if word in names else spelling.get(word.casefold(), word))
        return f" _{len(found) - 1} "  # The spaces keep it from joining a number or a word.

    plain = re.sub(words, placeholder, text, flags=re.I).translate(str.maketrans(_SPELLINGS))
    try:
        tree = ast.parse(re.sub("(?<![<>=!])=(?!=)", "==", plain).strip(), mode="eval").body
        if not isinstance(tree, ast.Compare):
            raise ValueError("it needs <=, >= or ==")
        sides = [_linear(side, found) for side in (tree.left, *tree.comparators)]
        return [
            _compared(text, *pair, op) for pair, op in zip(pairwise(sides), tree.ops, strict=True)
        ]
    except SyntaxError, RecursionError, MemoryError, OverflowError:
        problem = 'write it like "a + 2 * b <= 100"'
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"cannot read the constraint {text[:80]!r}: {problem}")


def _scaled(form: Form, factor: float) -> Form:
    return {name: factor * weight for name, weight in form.items()}


def _added(left: Form, right: Form) -> Form:
    return {name: left.get(name, 0.0) + right.get(name, 0.0) for name in left | right}


def _linear(node: ast.expr, names: list[str]) -> Form:
    match node:
        case ast.Constant(value=int() | float() as value):
            return {_ONE: float(value)}
        case ast.Name(id=name):
            return {names[int(name[1:])]: 1.0}
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as op):
            return _scaled(_linear(node.operand, names), -1 if isinstance(op, ast.USub) else 1)
        case ast.BinOp(op=op):
            left, right = _linear(node.left, names), _linear(node.right, names)
            if isinstance(op, ast.Add | ast.Sub):
                return _added(left, _scaled(right, -1 if isinstance(op, ast.Sub) else 1))
            if isinstance(op, ast.Mult) and set(left) == {_ONE}:
                return _scaled(right, left[_ONE])
            if isinstance(op, ast.Mult) and set(right) == {_ONE}:
                return _scaled(left, right[_ONE])
            if isinstance(op, ast.Div) and set(right) == {_ONE} and right[_ONE]:
                return _scaled(left, 1 / right[_ONE])
    raise ValueError("it must be linear: sums of names, each times a number")


def _compared(text: str, left: Form, right: Form, op: ast.cmpop) -> Constraint:
    if not isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE | ast.Eq):
        raise ValueError("it needs <=, >= or ==")
    sign = -1 if isinstance(op, ast.Gt | ast.GtE) else 1
    form = _added(_scaled(left, sign), _scaled(right, -sign))
    weights = {name: float(weight) for name, weight in form.items() if name != _ONE and weight}
    if not weights:
        raise ValueError("it needs a name")
    if not all(map(is_of_usual_size, form.values())):
        raise ValueError(f"its numbers must be {USUAL_SIZES}")
    return Constraint(
        text, weights, -form.get(_ONE, 0.0), isinstance(op, ast.Eq), isinstance(op, ast.Lt | ast.Gt)
    )
