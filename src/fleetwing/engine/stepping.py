"""One turn of the loop: schedule, run the model, and give each sequence its results."""

from time import perf_counter

from fleetwing.backends.base import Backend, Draw, Step
from fleetwing.cache.manager import KVCache
from fleetwing.engine.profile import Profile
from fleetwing.engine.scheduler import Scheduler


def run_step(scheduler: Scheduler, cache: KVCache, backend: Backend, profile: Profile) -> None:
    """Runs once for every token of a lone stream, so nothing in it may cost more with a longer context."""
    started = perf_counter()  # Loading a prefix from another tier is part of its prefill.
    batch = scheduler.schedule()
    if not batch:
        return

    token_ids: list[int] = []
    query_offsets = [0]
    context_lengths = []
    block_tables: list[list[list[int]]] = [[] for _ in cache.pools]
    draws: list[Draw] = []
    draw_ends = []
    decode_rows = 0
    for sequence in batch:
        lease = sequence.lease
        start, end = lease.computed, lease.length
        sequence.add_draws(draws, len(token_ids), start, end)
        draw_ends.append(len(draws))
        token_ids += sequence.tokens[start:end]
        query_offsets.append(len(token_ids))
        context_lengths.append(end)
        for table in lease.tables:
            block_tables[table.pool.group].append(table.slots)
        if not sequence.steps:
            profile.prefill_runs += 1
            profile.reused_tokens += lease.reused
        elif sequence.generated and end == len(sequence.tokens):
            decode_rows += 1
            profile.generation_runs += sequence.generated == 1

    results = backend.step(Step(token_ids, query_offsets, context_lengths, block_tables, draws)).result()
    now = perf_counter()
    profile.generated_tokens += decode_rows
    profile.add_step(now - started, len(token_ids), decode_rows)

    draw_start = 0
    for index, sequence in enumerate(batch):
        cache.commit(sequence.id, context_lengths[index])
        if reason := sequence.advance(results[draw_start : draw_ends[index]], len(batch), now):
            scheduler.finish(sequence, reason)
        draw_start = draw_ends[index]
