"""Which bytes of a round belong to which server. rounds.proto gives the rule."""

from collections.abc import Iterable

from fanfold._memory.arrays import Array, byte_view

STRIPE_BYTES = 1 << 20


def stripes_of(
    arrays: Iterable[Array], server: int = 0, servers: int = 1, rows: int = 1
) -> list[list[Array]]:
    """For each dense array, views of the server's bytes of it, in the order that they travel.

    The result of an all-gather has `rows`, each striped as one contribution is.
    """
    stripes = []
    first = server
    for array in arrays:
        flat = byte_view(array)
        if servers == rows == 1:
            stripes.append([flat] if flat.size else [])
            continue
        size = flat.size // rows
        table = flat.reshape(rows, size)
        starts = range(first * STRIPE_BYTES, size, servers * STRIPE_BYTES)
        stripes.append([row for at in starts for row in table[:, at : at + STRIPE_BYTES]])
        first = (first - len(range(0, size, STRIPE_BYTES))) % servers
    return stripes
