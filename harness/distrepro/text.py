"""Makes other people's text safe to show."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Drops colours, and spells out what a terminal would act on."""
    plain = _COLOUR.sub("", text).replace("\r\n", "\n")
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], plain)


def one_line(text: str, width: int = 300) -> str:
    line = " ".join(printable(text[: width * 10]).split())
    return line if len(line) <= width else line[: width - 3] + "..."
