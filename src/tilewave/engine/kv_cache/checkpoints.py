"""Where a sequence's recurrent states and sliding windows are kept, since those cannot go back to just any token."""

from tilewave.engine.request import Request
from tilewave.layers.cache import PAGE_SIZE

INTERVAL = 4096  # the most tokens between two checkpoints
_LEAST_GAP = 128  # a checkpoint ends a chunk, and computing this many tokens again costs no more than a further step
_OPENING = 8  # tokens at a prompt's end that open the reply, and that the next turn's template may spell differently


def positions(request: Request, matched: int) -> list[int]:
    """In order, each at the start of a page.

    One is where the prompt parts from the `matched` tokens of an earlier one, and one just before its end. Others are
    at the ends of messages: the first long one, which is the system prompt; the one before the last, which a user may
    edit; and enough between that no edit is far from one.
    """
    next_turn = _page_start(max(request.prompt_length - _OPENING, 0))
    ends = sorted({_page_start(end) for end in request.message_ends if _LEAST_GAP <= end <= next_turn - _LEAST_GAP})
    chosen, previous = {matched, next_turn}, 0
    for position in [*ends, next_turn]:
        chosen.update(range(previous + INTERVAL, position, INTERVAL))
        previous += max(position - previous - 1, 0) // INTERVAL * INTERVAL
        is_notable = position in ends[:1] + ends[-1:] and abs(position - request.confirmed) >= _LEAST_GAP
        if position - previous >= (_LEAST_GAP if is_notable else INTERVAL // 2):
            chosen.add(previous := position)
    reply_end = request.prompt_length + (request.sampling.max_new_tokens if request.sampling else 0)
    chosen.update(range((next_turn // INTERVAL + 1) * INTERVAL, reply_end, INTERVAL))
    return sorted(position for position in chosen if not request.span_cut_at(position))


def _page_start(position: int) -> int:
    return position // PAGE_SIZE * PAGE_SIZE
