"""Phrases that runs, studies and commands share."""


def printable(text: object) -> str:
    """Text from a file, without the control characters that a terminal would act on."""
    return "".join(character if character.isprintable() else "?" for character in str(text))


def format_return(mean: float, sem: float | None) -> str:
    return f"{mean:.2f}" if sem is None else f"{mean:.2f} +/- {sem:.2f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
