"""One program for each SampleRequest. It sorts nothing: bisection finds the edges of top-k and top-p.

A row is read LANES logits at a time, so each lane sees every LANES-th id. cuda/sampler.py writes the records.
"""

import triton
import triton.language as tl

from fleetwing.backends import step

SAMPLE_FIELDS = tl.constexpr(17)
_NOT_FINITE, _NOTHING_ALLOWED = tl.constexpr(step.NOT_FINITE), tl.constexpr(step.NOTHING_ALLOWED)
_INFINITY = tl.constexpr(float("inf"))
_NO_ID = tl.constexpr(2**31 - 1)
_LARGEST_EDITED = tl.constexpr(1e37)
_DEEPEST = tl.constexpr(70.0)  # A scaled logit this far below the top is never sampled.


@triton.jit
def sample(
    sampled, logits, work, listed, vocab_map, samples, words,
    VOCAB: tl.constexpr, STRIDE: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Results go into `words`. `sampled` gets the token that the next step's placeholder stands for."""
    index = tl.program_id(0)
    record = samples + index * SAMPLE_FIELDS
    if tl.load(record) == 0:
        return
    result, token = words + tl.load(record), tl.load(record + 1)
    logprobs, candidates = tl.load(record + 2), tl.load(record + 3)
    logits, work, listed = logits + index * STRIDE, work + index * STRIDE, listed + index * STRIDE

    best, place, spoiled = _scan(work, logits, vocab_map, tl.load(record + 4), VOCAB, LANES)
    top, log_total = tl.max(best), 0.0
    if spoiled:
        token = tl.full([], _NOT_FINITE, tl.int32)
    else:
        if (logprobs >= 0) | (candidates > 0):
            log_total = top + tl.log(_mass(work, STRIDE, -_INFINITY, top, 1.0, LANES))
        _list_best(result + 2, logprobs, logits, work, best, place, log_total, STRIDE, DEPTH)
        if token < 0:
            if (tl.load(record + 6) > 0) | (tl.load(record + 8) > 0) | (tl.load(record + 10) >= 0):
                _edit(work, record, words, LANES)
                best, place, _ = _scan(
                    work, work, words + tl.load(record + 9), tl.load(record + 10), VOCAB, LANES
                )
                top = tl.max(best)
            token = tl.where(top > -_INFINITY, tl.min(tl.where(best == top, place, _NO_ID)), _NOTHING_ALLOWED)
            lists = result + 2 + 3 * tl.maximum(logprobs, 0)
            _list_best(lists, candidates, logits, work, best, place, log_total, STRIDE, DEPTH)
            if (token >= 0) & (_real(record + 13) > 0):
                token = _choose(work, listed, record, best, top, token, VOCAB, STRIDE)
    tl.store(result, token)
    tl.store(result + 1, (tl.load(logits + tl.maximum(token, 0)) - log_total).to(tl.int32, bitcast=True))
    tl.store(sampled + index, tl.maximum(token, 0))


@triton.jit
def _real(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _scan(work, source, allowed, count, VOCAB: tl.constexpr, LANES: tl.constexpr):
    """Copies what `count` words of bits allow, or all if it is -1. Gives each lane's best, and its id."""
    place = tl.arange(0, LANES)
    best, spoiled = tl.full([LANES], -_INFINITY, tl.float32), tl.zeros([LANES], tl.int1)
    for start in range(0, VOCAB, LANES):
        ids = start + tl.arange(0, LANES)
        x, kept = tl.load(source + ids), ids < VOCAB
        if count >= 0:
            kept &= (tl.load(allowed + ids // 32, ids // 32 < count, 0) >> (ids % 32) & 1) != 0
        spoiled |= kept & ~(tl.abs(x) < _INFINITY)
        x = tl.where(kept, x, -_INFINITY)
        tl.store(work + ids, x)
        place, best = tl.where(x > best, ids, place), tl.maximum(best, x)
    tl.debug_barrier()
    return best, place, tl.max(spoiled.to(tl.int32)) > 0


@triton.jit
def _edit(work, record, words, LANES: tl.constexpr):
    """Penalties, then offsets, which follow their ids. No id comes twice in either."""
    penalty = _real(record + 12)
    for kind in range(2):
        listed, count = words + tl.load(record + 5 + 2 * kind), tl.load(record + 6 + 2 * kind)
        for start in range(0, count, LANES):
            at = start + tl.arange(0, LANES)
            ids = tl.load(listed + at, at < count, 0)
            x = tl.load(work + ids, at < count, 0.0)
            offset = tl.load(listed + count + at, (at < count) & (kind == 1), 0).to(tl.float32, bitcast=True)
            edited = tl.where(kind == 1, x + offset, tl.where(x > 0, x / penalty, x * penalty))
            edited = tl.clamp(edited, -_LARGEST_EDITED, _LARGEST_EDITED)
            edited = tl.where((x == -_INFINITY) | (offset == -_INFINITY), -_INFINITY, edited)
            tl.debug_barrier()
            tl.store(work + ids, edited, at < count)
        tl.debug_barrier()


@triton.jit
def _list_best(out, count, logits, work, best, place, log_total, STRIDE: tl.constexpr, DEPTH: tl.constexpr):
    """Writes an id, or -1, and its log-probability before and after edits. Its lane then offers its next."""
    LANES: tl.constexpr = best.shape[0]
    for rank in range(count):
        top = tl.max(best)
        token = tl.min(tl.where(best == top, place, _NO_ID))
        tl.store(out + 3 * rank, tl.where(top > -_INFINITY, token, -1))
        tl.store(out + 3 * rank + 1, (tl.load(logits + token) - log_total).to(tl.int32, bitcast=True))
        tl.store(out + 3 * rank + 2, (top - log_total).to(tl.int32, bitcast=True))
        ids = token % LANES + tl.arange(0, DEPTH) * LANES
        x = tl.load(work + ids, ids < STRIDE, -_INFINITY)
        x = tl.where((x < top) | ((x == top) & (ids > token)), x, -_INFINITY)
        following, in_lane = tl.max(x), tl.arange(0, LANES) == token % LANES
        best = tl.where(in_lane, following, best)
        place = tl.where(in_lane, tl.min(tl.where(x == following, ids, _NO_ID)), place)
    tl.debug_barrier()


@triton.jit
def _choose(work, listed, record, best, top, greedy, VOCAB: tl.constexpr, STRIDE: tl.constexpr):
    """Narrows `work` to the tokens that can be sampled, with their ids in `listed`, and walks along them."""
    LANES: tl.constexpr = best.shape[0]
    top_k, scale, top_p = tl.load(record + 11), _real(record + 13), _real(record + 14)
    floor, mass = top - _DEEPEST / scale, 0.0
    if top_k > 0:  # At least k logits reach the k-th best of the lanes.
        maxima = listed.to(tl.pointer_type(tl.float32))
        tl.store(maxima + tl.arange(0, LANES), best)
        tl.debug_barrier()
        floor, _ = _edge(maxima, LANES, top_k.to(tl.float32), floor, top, 0.0, LANES)
    elif top_p < 1:  # Even if every token were this light, together they would not reach into the nucleus.
        mass = _mass(work, STRIDE, floor, top, scale, LANES)
        floor = tl.clamp(top + tl.log((1 - top_p) * mass / (2 * VOCAB)) / scale, floor, top)
    count = _keep(work, listed, STRIDE, floor, VOCAB, True, LANES)

    for by_mass in range(2):  # Top-k is top-p with a weight of 1 for every token.
        if tl.where(by_mass == 1, top_p < 1, (top_k > 0) & (count > top_k)):
            if (by_mass == 1) & (top_k > 0):
                mass = _mass(work, count, floor, top, scale, LANES)
            target, slope = tl.where(by_mass == 1, top_p * mass, top_k.to(tl.float32)), scale * by_mass
            floor, above = _edge(work, count, target, floor, top, slope, LANES)
            ties = tl.clamp(tl.ceil((target - above) / tl.exp((floor - top) * slope)), 1.0, 1.0 * VOCAB)
            count = _keep(work, listed, count, floor, ties.to(tl.int32), False, LANES)

    floor = tl.maximum(floor, top - _real(record + 15))
    left = _real(record + 16) * _mass(work, count, floor, top, scale, LANES)
    found = tl.full([LANES], _NO_ID, tl.int32)
    for start in range(0, count, LANES):
        at = start + tl.arange(0, LANES)
        weights = _weights(tl.load(work + at), at < count, floor, top, scale)
        found = tl.minimum(found, tl.where((tl.cumsum(weights) > left) & (weights > 0), at, _NO_ID))
        left -= tl.sum(weights)
    first = tl.min(found)
    return tl.load(listed + first, first < _NO_ID, greedy)  # If rounding leaves mass over, the best gets it.


@triton.jit
def _weights(x, real, floor, top, scale):
    return tl.where(real & (x >= floor), tl.exp((x - top) * scale), 0.0)


@triton.jit
def _mass(values, count, floor, top, scale, LANES: tl.constexpr):
    total = tl.zeros([LANES], tl.float32)
    for start in range(0, count, LANES):
        at = start + tl.arange(0, LANES)
        total += _weights(tl.load(values + at), at < count, floor, top, scale)
    return tl.sum(total)


@triton.jit
def _edge(values, count, target, low, top, scale, LANES: tl.constexpr):
    """The highest value from which on the weights reach `target`, or else `low`; and the weight above it."""
    high, above = top, 0.0
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        total = tl.zeros([LANES], tl.float32)
        over, under = tl.full([LANES], _INFINITY, tl.float32), tl.full([LANES], -_INFINITY, tl.float32)
        for start in range(0, count, LANES):
            at = start + tl.arange(0, LANES)
            x = tl.where(at < count, tl.load(values + at), -_INFINITY)
            total += _weights(x, at < count, middle, top, scale)
            over = tl.minimum(over, tl.where(x >= middle, x, _INFINITY))
            under = tl.maximum(under, tl.where(x < middle, x, -_INFINITY))
        # Each bound moves on to a value that is there, so few rounds are needed.
        weight = tl.sum(total)
        if weight >= target:
            low = tl.min(over)
        else:
            high, above = tl.max(under), weight
    return low, above


@triton.jit
def _keep(work, listed, count, edge, ties, IS_WHOLE: tl.constexpr, LANES: tl.constexpr):
    """Moves the values above `edge`, and the first `ties` that equal it, to the front. Gives how many."""
    higher, equal = 0, 0
    for start in range(0, count, LANES):
        at = start + tl.arange(0, LANES)
        x, ids = tl.where(at < count, tl.load(work + at), -_INFINITY), at
        if not IS_WHOLE:
            ids = tl.load(listed + at)
        marks = tl.where(x > edge, 1, tl.where(x == edge, 1 << 16, 0))  # two counts in one sum
        before, marked = tl.cumsum(marks) - marks, tl.sum(marks)
        tied = equal + (before >> 16)
        place = higher + (before & 0xFFFF) + tl.minimum(tied, ties)
        kept = (x > edge) | ((x == edge) & (tied < ties))
        tl.debug_barrier()
        tl.store(work + place, x, kept)
        tl.store(listed + place, ids, kept)
        higher, equal = higher + (marked & 0xFFFF), equal + (marked >> 16)
    tl.debug_barrier()
    return higher + tl.minimum(equal, ties)
