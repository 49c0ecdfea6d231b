"""Text for the user: other people's is made safe to show."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_SSH_USER = re.compile(r"(?<=ssh://)[^/\s:]*@")
_QUERY = re.compile(r"(https?://[^\s?]+)\?[^\s`'\")]+")


def printable(text: str) -> str:
    """Drops colours, and spells out what a terminal would act on."""
    plain = _COLOUR.sub("", text).replace("\r\n", "\n")
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], plain)


def one_line(text: str, width: int = 300) -> str:
    line = " ".join(printable(text[: width * 10]).split())
    return line if len(line) <= width else line[: width - 3] + "..."


def without_middle(text: str, limit: int, gap: str = " ... ") -> str:
    """For a message whose cause may be at its start or at its end."""
    half = (limit - len(gap)) // 2
    return text if len(text) <= limit else text[:half] + gap + text[-half:]


def redacted(text: str) -> str:
    """Drops user names, passwords and query tokens from every URL. An ssh login name is no secret."""
    without_user = _USER_INFO.sub(lambda user: user[0] if _SSH_USER.match(text, user.start()) else "", text)
    return _QUERY.sub(r"\1", without_user)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
