"""Cut work into even parts."""


def spans(total: int, longest: int, multiple_of: int = 1) -> list[slice]:
    """Cut `range(total)` evenly into slices of at most `longest`, in number a multiple if it can."""
    if total <= longest and multiple_of == 1:
        return [slice(0, total)] if total else []
    count = -(-total // max(1, longest))
    count = min(total, -(-count // multiple_of) * multiple_of)
    return [slice(total * part // count, total * (part + 1) // count) for part in range(count)]
