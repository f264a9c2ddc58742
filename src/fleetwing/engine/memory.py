"""The memory plan: divides one budget, and settles the context length that it allows.

The budget first pays for what is fixed: weights, scratch and the interpreter. What is left is the room, of
which the KV pools take as much as is of use. Each group's manager says how many blocks a request needs.
Recurrent states, whose number does not follow from a length, get a share of the room before the KV pools.
Experts that do not fit get only what is left, and the system reads them from their file as they are chosen.

A server of several models pays for the interpreter once, and gives each model a share as its budget
(`server/budget.py`). A plan for a share does not depend on how much memory is free.
"""

import logging
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fleetwing import system
from fleetwing.backends.base import DeviceMemory, KVGroup, ModelRunner
from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.cache.coordinator import GroupPlan
from fleetwing.cache.managers import MANAGERS
from fleetwing.cache.managers.sliding_window import largest_window
from fleetwing.cache.tiers.disk import QUEUE_BYTES, least_size_cap
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError, format_size
from fleetwing.ir.cache_spec import CacheSpec, widest
from fleetwing.ir.program import Graph
from fleetwing.models.media import MOST_IMAGE_BYTES

logger = logging.getLogger("fleetwing")

INTERPRETER_BYTES = 160 << 20  # Python, its libraries and the tokenizer
RECORD_BYTES = 1536  # the cache's own record of one block
ENDLESS_CONTEXT = 1 << 30  # positions stay within 32 bits
_MODEST_KV_BYTES = 1 << 30  # unasked, the cache takes this, or one whole context if that is more
_USEFUL_STATES = 20  # enough for 16 sequences and some snapshots
_MOST_STATES = 1024  # or two for each sequence of a batch
_AMPLE_CONTEXT = 8192  # tokens, for which experts and other models make room unless a length is asked for
_MOST_CONTEXTS = 64  # beyond room for this many whole contexts, or one per batch row, more is not taken
_ENCODED_ROWS = 16384  # An encoder's outputs are kept for so many tokens, within a share of the budget.
_ENCODED_SHARE = 1 / 8
_LEAST_IMAGE_BYTES = 192 << 20  # enough for a photo of 12 million pixels
_AMPLE_IMAGE_BYTES = 768 << 20  # enough for the photos of any phone, several at once
_LEAST_PROMPT_CHARS = 1_000_000  # The memory for these also covers parsing a body of 8 MiB.
_REQUEST_BYTES = 512 << 20  # enough for preparing a request, with the largest vocabularies
_BYTES_PER_CHAR = 140  # while a text is tokenized
_BYTES_PER_VOCABULARY_TOKEN = 1024  # once grammars have indexed them
_TOKENIZER_BYTES_PER_TOKEN = 1536  # for BPE with that index, or for a Unigram vocabulary's trie
PROMPT_BYTES = _BYTES_PER_CHAR * _LEAST_PROMPT_CHARS
STORED_RESPONSE_BYTES = 32 << 20  # all that a server keeps for `previous_response_id`


def most_prompt_chars(max_model_len: int) -> int:
    """The longest prompt text: three times that of prose. Spaces make few tokens, but cost as much."""
    return max(_LEAST_PROMPT_CHARS, 12 * max_model_len)


@dataclass(frozen=True)
class MemoryPlan:
    """The context length, the pools, and the bytes that the budget has for everything else."""

    max_model_len: int
    groups: list[GroupPlan]
    spare_bytes: int  # what the budget leaves for adapters, and for a run of the encoder on a large input
    draft_blocks: int  # A draft's cache, if there is one, holds as many tokens as the widest group.
    draft_states: int  # It has so many recurrent states, if it needs any.
    encoded_bytes: int  # for the cache of an encoder's outputs
    image_bytes: int  # for decoding images, and for their files while they wait
    prompt_chars: int  # the most that a prompt may have
    step_tokens: int  # the most that the pools allow a step
    parts: Mapping[str, int] = field(default_factory=dict)  # the bytes that it sets aside, by their use
    useful_bytes: tuple[int, int] = (0, 0)  # of a share: enough for an ample context, and all that is of use


class _Planner:
    """The budget, its `fixed` parts by name, and the `room` that they leave."""

    def __init__(
        self,
        runner: ModelRunner,
        config: EngineConfig,
        draft: ModelRunner | None,
        encoder: Graph | None,
        is_trial: bool,
        wanted: int,
        vocab_size: int,
        adapter_bytes: int,
    ) -> None:
        self.config = config
        self.groups = [group for group in runner.store.groups if not group.is_recurrent]
        drafted = draft.store.groups if draft else ()
        self.own_states = [group for group in runner.store.groups if group.is_recurrent]  # one, or none
        self.state_cost = _cost_of([*self.own_states, *(group for group in drafted if group.is_recurrent)])
        self.specs = [group.spec for group in self.groups]
        self.geometries = [MANAGERS[type(spec)].planned_geometry(spec, BLOCK_TOKENS) for spec in self.specs]
        self.block_costs = [_cost_of([group]) for group in self.groups]
        self.widest = widest(self.specs)
        if draft:
            self.block_costs[self.widest] += RECORD_BYTES + sum(
                g.block_bytes for g in drafted if not g.is_recurrent
            )
        self.fixed = {
            "weights": runner.weight_bytes,
            "scratch": runner.scratch_bytes,
            "draft": draft.weight_bytes + draft.scratch_bytes if draft else 0,
            "vision LoRA": adapter_bytes,
        }
        if config.is_share and not (runner.device.memory and not runner.device.memory.is_shared):
            self.fixed["tokenizer"] = _TOKENIZER_BYTES_PER_TOKEN * vocab_size
        taken = runner.weight_bytes + (draft.weight_bytes if draft else 0)
        self._settle_budget(runner.device.memory, taken, is_trial)
        self.paged = self._page_experts(runner.pageable_bytes, wanted, encoder)
        self._set_aside_for_encoder(encoder)
        self.remote = any(group.remote_bytes for group in runner.store.groups)
        if self.remote:
            self.room = self._room_on_both_machines()

    def _settle_budget(self, gpu: DeviceMemory | None, taken: int, is_trial: bool) -> None:
        """The budget is 90% of what is free, plus the weights and interpreter, which have `taken` theirs."""
        config = self.config
        self.on_gpu = gpu is not None and not gpu.is_shared  # Then the budget is the GPU's alone.
        free = gpu.free() if gpu else system.available_memory()
        # Unasked, a GPU's cache fills the budget, so adapters and encoders may have half of the rest.
        self.reserve = free // 20 if self.on_gpu and config.memory is None else 0
        if self.on_gpu:
            self.budget = free * 9 // 10 + taken
        else:
            queue = QUEUE_BYTES + 2 * (sum(self.block_costs) + self.state_cost)
            self.fixed |= {"interpreter": INTERPRETER_BYTES, "kv_host_memory": config.kv_host_memory}
            self.fixed["disk queue"] = queue if config.kv_cache_dir is not None else 0
            mapped = taken if is_trial else system.mapped_memory()
            self.budget = min((free - mapped) * 9 // 10, free - mapped) + taken + INTERPRETER_BYTES
            if (space := system.free_address_space()) is not None:
                reserved = sum(self.fixed[name] for name in ("weights", "scratch", "draft", "interpreter"))
                self.budget = min(self.budget, space * 9 // 10 + reserved)
        if config.is_share:
            self.fixed.pop("interpreter", None)
        if config.memory is not None:  # Where the system tells nothing, the user's word is all there is.
            self.budget = min(config.memory, self.budget) if free and not config.is_share else config.memory
        self.room = self.budget - sum(self.fixed.values())

    def _page_experts(self, pageable: int, wanted: int, encoder: Graph | None) -> int:
        """Leaves so many bytes of experts out of the budget that a useful context fits, and returns them."""
        config = self.config
        tokens = config.max_model_len or min(wanted, _AMPLE_CONTEXT)
        needed = max(
            self.cost(self.need(tokens)),
            (config.kv_cache_tokens or 0) // BLOCK_TOKENS * sum(self.block_costs),
        )
        needed += (config.kv_cache_states or _USEFUL_STATES) * self.state_cost
        needed *= 1 if config.memory else 2  # Unasked, the cache takes half of the room.
        if not config.is_share:  # A share is large enough for its images, if the room allows that at all.
            needed += _AMPLE_IMAGE_BYTES * bool(encoder) + _REQUEST_BYTES * config.is_served
            needed += sum(self.block_costs)
        elif encoder:
            needed += _LEAST_IMAGE_BYTES
        paged = min(max(needed - self.room, 0), pageable)
        self.fixed["weights"] -= paged
        self.room += paged
        return paged

    def _set_aside_for_encoder(self, encoder: Graph | None) -> None:
        """Pays for its outputs, and works out what decoding images would like of the host's memory."""
        config = self.config
        row_bytes = 4 * sum(tap.width for tap in encoder.taps) if encoder else 0
        kept_rows = _ENCODED_ROWS if config.prefix_caching else 0
        host_room = system.available_memory() if self.on_gpu else max(self.room, 0)
        self.encoded_bytes = min(kept_rows * row_bytes, int(host_room * _ENCODED_SHARE))
        if not self.on_gpu:
            # A step's own rows are held twice: as outputs, and as its overlay.
            self.fixed["encoder outputs"] = self.encoded_bytes + 2 * config.max_step_tokens * row_bytes
            self.room -= self.fixed["encoder outputs"]
        elif config.kv_host_memory > host_room > 0:
            raise ConfigError(
                f"kv_host_memory is {format_size(config.kv_host_memory)}, but the host has only "
                f"{format_size(host_room)} available, and pinned memory cannot be swapped"
            )
        self.images = 0
        if encoder and not encoder.reads_tokens:
            share = host_room // (2 if self.on_gpu or config.memory is None else 4)
            self.images = min(max(share, _AMPLE_IMAGE_BYTES), MOST_IMAGE_BYTES)

    def _room_on_both_machines(self) -> int:
        """The room for whole blocks, when each machine holds a share of every block."""
        shares = [
            group.remote_bytes / cost for group, cost in zip(self.groups, self.block_costs, strict=True)
        ]
        shares += [group.remote_bytes / self.state_cost for group in self.own_states]
        here, there = self.room / (1 - min(shares)), self.groups[0].remote_room
        return int(here if there is None else min(here, there / max(shares)))

    def set_aside_for_requests(self, chars: int, vocab_size: int) -> int:
        """Pays for preparing one request. Returns how many of `chars` characters its prompt may have."""
        chars = min(chars, max(self.room // 4 // _BYTES_PER_CHAR, _LEAST_PROMPT_CHARS))
        self.fixed["requests"] = _BYTES_PER_CHAR * chars + _BYTES_PER_VOCABULARY_TOKEN * vocab_size
        self.fixed["requests"] += STORED_RESPONSE_BYTES
        self.room -= self.fixed["requests"]
        return chars

    def set_aside_for_long_prompts(self, wanted: int) -> int:
        """The same within a share. The server has paid for the first characters."""
        tokens = max(self.room, 0) // sum(self.block_costs) * BLOCK_TOKENS
        extra = most_prompt_chars(min(wanted, tokens)) - _LEAST_PROMPT_CHARS
        extra = min(extra, max(self.room, 0) // 4 // _BYTES_PER_CHAR)
        self.fixed["requests"] = _BYTES_PER_CHAR * extra
        self.room -= self.fixed["requests"]
        return _LEAST_PROMPT_CHARS + extra

    def useful_bytes(self, wanted: int, encoding: int) -> tuple[int, int]:
        """The budget with which a context is ample, and the one beyond which a modest cache gains nothing."""
        config = self.config
        others = self.budget - self.room + self.paged + encoding + _LEAST_IMAGE_BYTES * bool(self.images)
        others += (config.kv_cache_states or _USEFUL_STATES) * self.state_cost

        def with_prompts(size: int, length: int) -> int:
            return others + size + _BYTES_PER_CHAR * (most_prompt_chars(length) - _LEAST_PROMPT_CHARS)

        if tokens := config.kv_cache_tokens:
            size = self.cost([geometry.blocks(tokens) for geometry in self.geometries])
            return (with_prompts(size, min(tokens + BLOCK_TOKENS, wanted)),) * 2
        ample, whole = config.max_model_len or min(wanted, _AMPLE_CONTEXT), self.need(wanted)
        most = max(self.cost(whole), min(_MODEST_KV_BYTES, self.most_of_use(whole)))
        least = self.cost(self.need(ample)) if MANAGERS[type(self.specs[0])].keeps_prefixes else most
        return with_prompts(least, ample), with_prompts(most, ample) + self.images

    def most_of_use(self, need: list[int]) -> int:
        """The bytes of the largest pools that are of use, if one request can `need` so many blocks."""
        config = self.config
        most = self.cost(need) * max(config.max_batch_size, _MOST_CONTEXTS)
        if MANAGERS[type(self.specs[0])].keeps_prefixes:
            return most
        # One step's sequences, and the next in line.
        return min(most, self.cost([need[0] + self.need(config.max_step_tokens)[0] + config.max_batch_size]))

    def set_aside_for_states(self, wanted: int) -> int:
        """Pays for recurrent states, and returns their number. They leave room for a context that is set."""
        config, cost = self.config, self.state_cost
        if not cost:
            if config.kv_cache_states:
                raise ConfigError("kv_cache_states changes nothing, as the model has no recurrent layers")
            return 0
        is_modest = config.memory is None and not self.on_gpu
        share = min(_MODEST_KV_BYTES, self.room // 4) if is_modest else self.room // 3
        share = max(share, min(_USEFUL_STATES * cost, self.room // 2))
        promised = self.cost(self.need(config.max_model_len or 1))
        if config.is_share:
            ample = self.cost(self.need(min(wanted, _AMPLE_CONTEXT)))
            share = min(share, max(self.room - ample, _USEFUL_STATES * cost))
        if config.kv_cache_tokens:
            promised = self.cost([geometry.blocks(config.kv_cache_tokens) for geometry in self.geometries])
        count = min(min(share, self.room - promised) // cost, max(_MOST_STATES, 2 * config.max_batch_size))
        count = config.kv_cache_states or max(count, 1)
        if config.kv_cache_states and count * cost > self.room:
            raise self.too_small(f"kv_cache_states={count}", count * cost)
        self.fixed["recurrent states"] = count * cost
        self.room -= count * cost
        return count

    def need(self, length: int) -> list[int]:
        """Blocks for one request. After a preemption all its tokens are prefilled, so size for that."""
        return [geometry.beam_blocks(length, self.config.max_step_tokens) for geometry in self.geometries]

    def cost(self, blocks: list[int]) -> int:
        return sum(count * cost for count, cost in zip(blocks, self.block_costs, strict=True))

    def split(self, total: int, need: list[int], costs: list[int]) -> list[int]:
        """Blocks for each group, from its share of `total` bytes. Shares follow window times layers."""
        shares = apportion(total, [count * cost for count, cost in zip(need, costs, strict=True)])
        return [share // cost for share, cost in zip(shares, costs, strict=True)]

    @property
    def host_states(self) -> int:
        """Recurrent states get half of the secondary tier."""
        return self.config.kv_host_memory // 2 // _cost_of(self.own_states) if self.own_states else 0

    def host_blocks(self, blocks: list[int]) -> list[int]:
        """The rest of the secondary tier, divided as the primary pools are."""
        size, state = self.config.kv_host_memory, _cost_of(self.own_states)
        shares = self.split(
            size - self.host_states * state, blocks, [_cost_of([each]) for each in self.groups]
        )
        if size and (not all(shares) or size < 2 * state):
            least = -(-self.cost(blocks) // min(blocks))
            least = 2 * max(least, state) if state else least
            raise ConfigError(f"kv_host_memory={size} holds no block: it needs {least} bytes")
        return shares

    def too_small(self, what: str, needed: int, advice: str = "") -> ConfigError:
        available = "the GPU's free memory" if self.on_gpu else "the memory available"
        available += " under ulimit -v" if system.address_space_limit() and not self.on_gpu else ""
        budget = "memory" if self.budget == self.config.memory else available
        budget = "its share of the memory" if self.config.is_share else budget
        if self.remote:
            return ConfigError(
                f"{what} needs {format_size(needed)} of KV cache, but the edge and the cloud have room for "
                f"{format_size(max(self.room, 0))} between them.{advice}"
            )
        parts = ", ".join(f"{name} {format_size(size)}" for name, size in self.fixed.items() if size)
        return ConfigError(
            f"{what} needs {format_size(needed)} of KV cache, but {budget} ({format_size(self.budget)}) "
            f"leaves {format_size(max(self.room, 0))} after {parts}.{advice}"
        )

    def fit_tokens(self, tokens: int, wanted: int) -> tuple[int, list[int]]:
        """The context length and the pools, when the pools' size is given."""
        blocks = [geometry.blocks(tokens) for geometry in self.geometries]
        if self.cost(blocks) > self.room:
            raise self.too_small(f"kv_cache_tokens={tokens}", self.cost(blocks))
        if max(self.need(wanted)) <= blocks[0]:
            return wanted, blocks
        if self.config.max_model_len is not None:
            raise ConfigError(
                f"max_model_len={wanted} needs kv_cache_tokens of at least "
                f"{max(self.need(wanted)) * BLOCK_TOKENS}, not {tokens}"
            )
        return blocks[0] * BLOCK_TOKENS, blocks

    def fit_budget(self, wanted: int, encoding: int) -> tuple[int, list[int]]:
        """The context length and the pools, when they follow from the budget.

        They leave `encoding` bytes, or half of the room, unless an explicit max_model_len needs those.
        Of the rest they leave images up to three quarters: a little first, and more once a context fits.
        """
        config = self.config

        def longest(room: int) -> int:
            return bisect_right(range(1, wanted + 1), room, key=lambda length: self.cost(self.need(length)))

        if not longest(self.room):
            advice = " Give it more memory, or use a smaller model or quantization."
            if config.memory and config.memory < 1024 and not config.is_share:
                advice = f" A bare number counts bytes; did you mean {config.memory}GiB?"
            raise self.too_small("The shortest context", self.cost(self.need(1)), advice)
        if config.max_model_len is not None and longest(self.room) < wanted:
            advice = f" At most max_model_len={longest(self.room)} fits"
            capacity = self.room // sum(self.block_costs)
            window = largest_window(
                BLOCK_TOKENS, self.specs[0].sink_tokens, capacity, wanted, 0, config.max_step_tokens
            )
            helps = window and _windows_bound(self.specs)
            advice += f", or this length with attention_window={window}." if helps else "."
            raise self.too_small(f"max_model_len={wanted}", self.cost(self.need(wanted)), advice)

        is_modest = config.memory is None and not self.on_gpu
        room = self.room // 2 if is_modest else self.room  # Leave some to other programs.
        rest = self.room - min(encoding, self.room // 2)
        for_images = max(rest - self.cost(self.need(wanted)), _LEAST_IMAGE_BYTES)
        for_images = min(for_images, rest * 3 // 4, self.images)
        room = min(room, rest if self.on_gpu else rest - for_images)
        length = config.max_model_len or longest(room) or longest(self.room)
        need = self.need(length)
        if is_modest:
            room = min(room, _MODEST_KV_BYTES)
        room = min(room, self.most_of_use(need))
        extra = self.split(max(room - self.cost(need), 0), need, self.block_costs)
        return length, [least + more for least, more in zip(need, extra, strict=True)]


def _cost_of(groups: Sequence[KVGroup]) -> int:
    """The bytes of one block in each."""
    return sum(group.block_bytes + RECORD_BYTES for group in groups)


def apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Splits `total` in proportion to the weights. What rounding leaves goes one each to the first ones."""
    shares = [total * weight // sum(weights) for weight in weights]
    leftover = total - sum(shares)
    return [share + (index < leftover) for index, share in enumerate(shares)]


def _windows_bound(specs: Sequence[CacheSpec]) -> bool:
    return all(MANAGERS[type(spec)].is_bounded_by_window for spec in specs)


def wanted_length(specs: Sequence[CacheSpec], config: EngineConfig, trained_context: int) -> int:
    """The context length, if memory were no limit."""
    asked = config.max_model_len
    # Under windows no token looks further back than the model was trained to, however long the text.
    # A model's own windows are no such promise: its makers say how far it reads with them.
    has_sinks = any(spec.sink_tokens for spec in specs)
    unbounded = (has_sinks or any(config.attention_window or ())) and all(
        spec.window is not None and spec.window <= trained_context for spec in specs
    )
    if asked is None:
        return ENDLESS_CONTEXT if unbounded and has_sinks and _windows_bound(specs) else trained_context
    if asked > trained_context and not unbounded:
        takes_window = MANAGERS[type(specs[0])].keeps_prefixes
        raise ConfigError(
            f"max_model_len={asked} exceeds the model's trained context of {trained_context} tokens."
            + " Going further needs an attention_window within it." * takes_window
        )
    if asked > ENDLESS_CONTEXT:
        raise ConfigError(f"max_model_len={asked} exceeds the limit of {ENDLESS_CONTEXT}")
    return asked


def plan_memory(
    runner: ModelRunner,
    config: EngineConfig,
    trained_context: int,
    draft: ModelRunner | None = None,
    encoder: Graph | None = None,
    largest_span: int = 0,
    *,
    vocab_size: int = 0,
    adapter_bytes: int = 0,
    is_trial: bool = False,
) -> MemoryPlan:
    """A plan in which each pool holds one request of the longest length, so a lone request always finishes.

    `largest_span` is the most tokens that one run of the encoder may be asked for. A plan that
    `is_trial` is for weights that are not in memory yet, and logs nothing. `adapter_bytes` are for the
    model's own adapter, which is loaded later.
    """
    wanted = wanted_length([group.spec for group in runner.store.groups], config, trained_context)
    planner = _Planner(runner, config, draft, encoder, is_trial, wanted, vocab_size, adapter_bytes)
    if config.memory is not None and planner.budget < config.memory and not is_trial:
        # Pages are taken as blocks fill, so a budget beyond the machine's would end in a kill much later.
        logger.warning(
            "memory is %s, but only %s is available", format_size(config.memory), format_size(planner.budget)
        )
    chars = most_prompt_chars(wanted)
    encoding = runner.encoding_bytes(min(largest_span, wanted))
    useful = planner.useful_bytes(wanted, encoding) if config.is_share else (0, 0)
    if config.is_share and not planner.on_gpu:
        chars = planner.set_aside_for_long_prompts(wanted)
    elif config.is_served and config.memory is not None and not planner.on_gpu:
        chars = planner.set_aside_for_requests(chars, vocab_size)
    states = planner.set_aside_for_states(wanted)
    if config.kv_cache_tokens is None:
        length, blocks = planner.fit_budget(wanted, encoding)
    else:
        length, blocks = planner.fit_tokens(config.kv_cache_tokens, wanted)
    least = least_size_cap([group.block_bytes for group in runner.store.groups])
    if config.kv_disk_size is not None and config.kv_disk_size < least:
        raise ConfigError(f"kv_disk_size={config.kv_disk_size} holds no block: it needs {least} bytes")
    groups = list(map(GroupPlan, planner.specs, blocks, planner.host_blocks(blocks)))
    groups += [GroupPlan(group.spec, states, planner.host_states) for group in planner.own_states]

    if planner.paged and not is_trial:
        logger.warning(
            "The memory budget of %s lacks room for %s of the experts' %s. They run from their mapped file, "
            "which is slower whenever the system has to read it again",
            *map(format_size, (planner.budget, planner.paged, runner.pageable_bytes)),
        )
    shrunk = length < wanted and config.kv_cache_tokens is None
    if not is_trial:
        logger.log(
            logging.WARNING if shrunk else logging.INFO,
            "max_model_len=%d%s; KV cache of %s tokens in %s%s; memory budget %s",
            length,
            f" (shrunk from {wanted} to fit)" if length < wanted else "",
            " + ".join(f"{count * BLOCK_TOKENS:,}" for count in blocks),
            format_size(planner.cost(blocks)),
            f", and {states} recurrent states in {format_size(states * planner.state_cost)}"
            if states
            else "",
            format_size(planner.budget),
        )
    spare_bytes = planner.room - planner.cost(blocks) + planner.reserve
    images = planner.images
    if not planner.on_gpu:
        images = min(images, spare_bytes - min(encoding, planner.room // 2, spare_bytes * 7 // 8))
        spare_bytes -= images
    chars = min(chars, most_prompt_chars(length))
    return MemoryPlan(
        length,
        groups,
        spare_bytes + adapter_bytes + config.adapter_room,
        blocks[planner.widest],
        states,
        planner.encoded_bytes,
        images,
        chars,
        config.max_step_tokens,
        {name: size for name, size in planner.fixed.items() if size} | {"KV cache": planner.cost(blocks)},
        useful,
    )
