"""Formatting of counts, numbers and user-supplied strings in messages."""

import re
from collections.abc import Sequence

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def format_plural(noun: str, count: float) -> str:
    return noun if count == 1 else f"{noun}s"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {format_plural(noun, count)}"


def escape_control_characters(text: str) -> str:
    """Escape the terminal control characters in `text`, except newlines and tabs."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_names(names: Sequence[str], max_count: int = 8) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(repr, names[:max_count])) + suffix


def format_number(value: float, digits: int = 4) -> str:
    """Format `value` to `digits` significant digits, or as an integer if it is large."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:.{digits}g}"
