"""Words that reports share."""


def count_of(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 layer" or "2 layers"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"
