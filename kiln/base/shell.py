"""Commands that a message asks the user to paste."""

import os
import re
import shlex


def shell_words(*words: str) -> str:
    """Quoted for this system's shell. Windows takes only double quotes, and no path there holds one."""
    if os.name != "nt":
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w:./\\-]+", word) else f'"{word}"' for word in words)
