"""JSON as people type and paste it: with trailing commas, Python's spellings, and quotes of any kind."""

import json
import re

# Word processors and chat programs curl quotes, whichever way round they like.
QUOTED = r""""[^"\\]*(?:\\.[^"\\]*)*"|'[^']*'|[\u201c-\u201e][^\u201c-\u201e]*[\u201c-\u201e]"""
QUOTED += r"|[\u2018-\u201a][^\u2018-\u201a]*[\u2018-\u201a]"

# Escapes are stepped over, or in a string without an end each \" would start another search for one.
_LOOSE = re.compile(rf"{QUOTED}|\\.|(?<![\[{{,\s])\s*,(?=\s*(?:[\]}}]|\Z))|\b(?:True|False|None)\b|\u00a0")
_WORDS = {"True": "true", "False": "false", "None": "null", "\u00a0": " "}


def strict_json(text: str) -> str:
    """What is strict JSON already stays as it is."""

    def mend(match: re.Match[str]) -> str:
        token = match[0]
        if token in _WORDS or token.lstrip() == ",":
            return _WORDS.get(token, "")
        return token if token.startswith(('"', "\\")) else json.dumps(token[1:-1])

    return _LOOSE.sub(mend, text)
