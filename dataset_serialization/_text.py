"""Makes untrusted text safe to print in a terminal."""


def printable(text: str) -> str:
    """Escapes every character that a terminal could take as a command, line ends included."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
