"""The checks of a Job's arguments that are not tensors."""

import math
import operator
from collections.abc import Collection
from typing import Any

from fanfold._calls.call import to_deadline
from fanfold._errors import check_text, invalid
from fanfold._rounds.compression.codec import CODECS, Codec


def to_timeout(timeout: Any) -> float:
    """Seconds, which are infinite for None."""
    return math.inf if to_deadline(timeout) == math.inf else float(timeout)


def to_sizes(sizes: Any, what: str, world_size: int) -> list[int] | None:
    """A number of rows for each rank."""
    if sizes is None:
        return None
    listed = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    if not isinstance(listed, list | tuple | range) or len(listed) != world_size:
        raise invalid(
            f"{what}= takes a number of rows for each of {world_size} ranks, not {sizes!r:.80}"
        )
    return [to_integer(size, f"an entry of {what}=", range(1 << 63)) for size in listed]


def to_codec(compress: object) -> Codec | None:
    """The codec that a `compress` argument names."""
    if compress is None:
        return None
    if not (isinstance(compress, str) and compress in CODECS):
        names = ", ".join(f'"{name}"' for name in CODECS)
        raise invalid(f"compress= takes {names} or None, not {compress!r:.80}")
    return CODECS[compress]


def to_feedback_key(feedback: object) -> str | None:
    if isinstance(feedback, bool):
        return "" if feedback else None
    if not isinstance(feedback, str):
        raise invalid(f"feedback= takes True, False or a string, not {feedback!r:.80}")
    return feedback


def to_averaged_names(average: Any) -> list[str]:
    if average is None:
        return []
    if isinstance(average, str):
        average = [average]
    # A generator would be empty from the second step on, and those weights would get the optimizer.
    if not isinstance(average, Collection):
        raise invalid(f"average= takes a list or set of the weights' names, not {average!r:.80}")
    return [check_text(name, "a name in average=") for name in average]


def to_fragment(fragment: Any) -> str:
    if fragment is not None and len(check_text(fragment, "fragment=").encode()) > 128:
        raise invalid("a fragment's name is limited to 128 bytes")
    return fragment or ""


def to_merge_fields(clip_norm: Any, merge: object) -> dict[str, Any]:
    """The fields of a Contribution that say how its round merges the deltas."""
    if merge not in ("mean", "median"):
        raise invalid(f'merge= takes "mean" or "median", not {merge!r:.80}')
    fields: dict[str, Any] = {"merge": merge} if merge == "median" else {}
    if clip_norm is not None:
        fields["clip_norm"] = to_number(clip_norm, "clip_norm")
        if not 0 < fields["clip_norm"] < math.inf:
            raise invalid(f"clip_norm must be finite and above 0, not {clip_norm!r}")
    return fields


def to_integer(value: Any, what: str, allowed: range = range(-1 << 31, 1 << 31)) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise invalid(f"{what} must be an integer, not {value!r:.80}") from None
    if number not in allowed:
        raise invalid(f"{what} {number} is out of range")
    return number


def to_number(value: Any, what: str) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise invalid(f"{what} must be a number, not {value!r:.80}")
