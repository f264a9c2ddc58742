"""What the run of a table prints: its answers, its totals, and after a trial the time of the whole job."""

from typing import TYPE_CHECKING, Any, TextIO

from fleetwing.batch.tables.cells import cell_text
from fleetwing.batch.tables.plan import SKIPPED, PromptTotals
from fleetwing.batch.tables.table import AnsweredTable

if TYPE_CHECKING:
    from fleetwing.batch.tables.run import TableRun

_CHARS_AROUND_CELLS = 24  # A row costs about so much more than its cells, for the end of the chat template.


def print_totals(
    answered: AnsweredTable, run: "TableRun", seconds: float, output: str, console: TextIO
) -> int:
    """Returns how many rows failed."""
    rows = skipped = incomplete = failed = 0
    for *cells, error in answered.added_cells():
        has_answer = any(cell is not None for cell in cells[: answered.answer_width])
        rows += 1
        skipped += error == SKIPPED
        incomplete += error is not None and has_answer
        failed += error not in (None, SKIPPED) and not has_answer
    totals = f"Answered {rows - skipped - failed:,} of {rows:,} rows in {seconds:.1f} s"
    if run.computed != run.answered:
        equal = run.answered - run.kept - run.computed
        totals += ": " + _counts(
            {"computed": run.computed, "equal to others": equal, "kept from before": run.kept}
        )
    print(f"{totals}. Wrote {output}", file=console)
    if notes := _counts({"failed": failed, "incomplete": incomplete, "skipped as empty": skipped}):
        print(f"{notes}; see the column {answered.added[-1].name!r}.", file=console)
    return failed


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def print_estimate(
    rows: int,
    seconds: float,
    profile: dict[str, Any],
    tried: PromptTotals,
    whole: PromptTotals,
    batch_size: int,
    console: TextIO,
) -> None:
    """`seconds` and `profile` are those of the requests that were `tried`."""
    less = ", or less as batches fill" if tried.requests < batch_size and "generation" in profile else ""
    estimate = _duration(_estimate(seconds, profile, tried, whole))
    print(f"All {rows:,} rows would take about {estimate}{less}.", file=console)


def print_answers(answered: AnsweredTable, console: TextIO) -> None:
    for row, cells in answered:
        filled = [
            (each.name, cell_text(cell))
            for each, cell in zip(answered.added, cells, strict=True)
            if cell is not None
        ]
        is_plain = len(answered.added) == 2 and cells[-1] is None
        lines = (text if is_plain else f"{name}: {text}" for name, text in filled)
        print(f"--- {row.label}", *lines, "", sep="\n", file=console)


def _estimate(seconds: float, profile: dict[str, Any], tried: PromptTotals, whole: PromptTotals) -> float:
    """The whole job's time. Prefill grows with the cells' length, and generation only with their number."""
    times = {stage["stage_id"]: stage["total_gpu_time_ms"] for stage in profile.get("stages", ())}
    prefill = times.get("llm_prefill", 0) / sum(times.values()) if any(times.values()) else 1.0
    sizes = [each.chars + _CHARS_AROUND_CELLS * each.requests for each in (whole, tried)]
    return seconds * (prefill * sizes[0] / sizes[1] + (1 - prefill) * whole.requests / tried.requests)


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.{1 if seconds < 10 * length else 0}f} {unit}"
    return f"{max(seconds, 1):.0f} s"
