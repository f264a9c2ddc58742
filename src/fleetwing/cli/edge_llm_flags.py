"""How `llm_inference` reads TensorRT Edge-LLM's flags: their other spellings, and those that we refuse."""

import re
from itertools import islice
from typing import Any, NamedTuple

from fleetwing.cli.help_pages import Command

TREE_FLAGS = ("--eagleDraftTopK", "--eagleDraftStep", "--eagleVerifyTreeSize")
# Those of release 0.4.0. They are tried first, so that no later flag makes an abbreviation ambiguous.
_FIRST_FLAGS = (
    *("--engineDir", "--multimodalEngineDir", "--inputFile", "--outputFile", "--profileOutputFile"),
    *("--batchSize", "--maxGenerateLength", "--warmup", "--dumpOutput", "--dumpProfile", "--debug", "--help"),
    *("--eagle", *TREE_FLAGS),
)


class Refusal(NamedTuple):
    """Why we do not take one of Edge-LLM's flags, and the value with which it asks for nothing."""

    reason: str
    neutral: str | None = None


def _refuse(reason: str, names: str) -> dict[str, Refusal]:
    """A name may end in `=VALUE`, its neutral value."""
    flags = (name.partition("=") for name in names.split())
    return {f"--{name}": Refusal(reason, neutral or None) for name, _, neutral in flags}


REFUSED_FLAGS = {
    **_refuse(
        "Fleetwing makes no speech",
        "enableAudioOutput enableThinkerTalkerStreaming talkerEngineDir code2wavEngineDir outputAudioDir "
        "cpSpecVerifySize=0",
    ),
    **_refuse(
        "Fleetwing prunes no image tokens, and --max-image-tokens makes fewer",
        "visualPrune visualPruneAlgo dartReductionRatio dartPivotImageTokens dartPivotTextTokens",
    ),
    **_refuse(
        "Fleetwing has no DFlash, JetSpec or DSpark drafts, only EAGLE3 and MTP heads",
        "dflashBlockSize=0 jetspecBlockSize=0 dsparkScheduler=off dsparkConfidenceThreshold "
        "dsparkMinProposalLen dsparkMaxProposalLen dsparkW2Backend=auto",
    ),
    **_refuse("Fleetwing has no tensor parallelism", "tpSize=1"),
    **_refuse(
        "--memory and --kv-cache-tokens size the caches here",
        "contextCacheMaxRecords contextCachePartialKVSnapshotPoolBytes encoderCacheBudgetBytes",
    ),
    **_refuse(
        "--kv-cache-states sets how many recurrent states are kept here",
        "contextCacheMaxSnapshots contextCacheRecurrentSnapshotPoolBytes",
    ),
    **_refuse(
        "it places the files of a TensorRT engine, and there is none here",
        "pleFile pleResidency pleCacheSlots offloadEmbedding rtxRuntimeCachePath",
    ),
}


class EdgeLlmCommand(Command):
    """A command whose camelCase flags may also be written with hyphens, and abbreviated."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {flag: each for each in self.get_params(ctx) for flag in (*each.opts, *each.secondary_opts)}
        theirs = {flag: options[flag].opts[0] for flag in options if not flag.islower()}
        theirs |= {flag: flag for flag in REFUSED_FLAGS}
        theirs |= {_with_hyphens(flag): meant for flag, meant in theirs.items()}
        spelled: list[str] = []
        rest = iter(args)
        for arg in rest:
            typed, equals, value = arg.partition("=")
            is_unknown = typed.startswith("--") and typed != "--" and typed not in options
            flag = _spelled_out(ctx, typed, theirs) if is_unknown else typed
            if refusal := REFUSED_FLAGS.get(flag):
                if refusal.neutral is None or (value if equals else next(rest, "")) != refusal.neutral:
                    ctx.fail(f"{typed} is not supported: {refusal.reason}. Remove it")
                continue
            spelled.append(flag + equals + value)
            if not equals and flag in options and not getattr(options[flag], "is_flag", False):
                spelled += islice(rest, 1)  # A value is never a flag.
        return super().parse_args(ctx, spelled)


def _spelled_out(ctx: Any, typed: str, theirs: dict[str, str]) -> str:
    """As in `getopt_long`, a flag's beginning will do if it begins no other."""
    if typed in theirs:
        return theirs[typed]
    meant = [flag for flag in _FIRST_FLAGS if flag.startswith(typed)]
    meant = meant or list(dict.fromkeys(flag for name, flag in theirs.items() if name.startswith(typed)))
    meant = [flag for flag in meant if flag not in REFUSED_FLAGS] or meant
    if len(meant) > 1:
        ctx.fail(f"{typed} could be {' or '.join(meant)}")
    return meant[0] if meant else typed


def _with_hyphens(flag: str) -> str:
    return re.sub("(?<=[a-z0-9])(?=[A-Z])", "-", flag).lower()
