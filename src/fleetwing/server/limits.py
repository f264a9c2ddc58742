"""How much one body may hold and ask for, so that its work and its memory are bounded."""

from collections.abc import Iterable
from dataclasses import replace

from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.protocols.common.protocol import GenerationRequest
from fleetwing.protocols.common.validation import FieldError

MAX_JSON_VALUES = 1 << 20
MAX_JSON_NODES = 1 << 18  # strings, lists and objects, which take far more memory than numbers do
MAX_PROMPT_TOKENS = 1 << 19
MAX_DETOKENIZED = 1 << 18
MAX_COUNTED_TOKENS = 1 << 17  # Clients count a text that is over the context, to learn how much to cut.
MAX_REPLY_TOKENS = 1 << 22
MAX_LISTED_TOKENS = 1 << 21  # scored, with their alternatives; for the replies, and again for the prompts


def check_json_size(text: str) -> None:
    """Refuses too many values before parsing, which holds the GIL and can take 20 times the text's size."""
    if sum(map(text.count, ",[{")) <= MAX_JSON_NODES // 4:
        return
    pieces = text.replace("\\\\", "").replace('\\"', "").split('"', 2 * MAX_JSON_NODES + 2)
    bare = "".join(pieces[::2])
    holders = bare.count("[") + bare.count("{")
    if holders + len(pieces) // 2 > MAX_JSON_NODES:
        raise FieldError("", f"The body is over the limit of {MAX_JSON_NODES:,} strings, lists and objects")
    if holders + bare.count(",") > MAX_JSON_VALUES:
        raise FieldError("", f"The body is over the limit of {MAX_JSON_VALUES:,} values")


def with_bounded_replies(request: GenerationRequest, max_model_len: int) -> GenerationRequest:
    """The request within the limit on replies. With no `max_tokens`, several outputs share it equally."""
    params = request.params
    outputs = max(len(request.prompts), 1) * max(params.n, params.best_of or 1, params.beam_width or 1)
    most = MAX_REPLY_TOKENS if params.logprobs is None else MAX_LISTED_TOKENS
    share = most // (outputs * (1 + (params.logprobs or 0)))
    if outputs == 1 or min(params.max_tokens or max_model_len, max_model_len) <= share:
        return request
    if params.max_tokens is None and params.min_tokens <= share:
        return replace(request, params=replace(params, max_tokens=share))
    raise FieldError(
        "max_tokens" if params.max_tokens else "min_tokens",
        f"should be at most {share} for {outputs} outputs with {params.logprobs or 0} alternatives to each "
        f"token, since these replies may have {most:,} tokens and alternatives in all",
    )


def with_bounded_prompts(
    request: GenerationRequest, processors: Iterable[OutputProcessor]
) -> list[OutputProcessor]:
    """Takes the prompts one by one, so that none is prepared once the body is over a limit."""
    alternatives = request.params.prompt_logprobs
    width = 0 if alternatives is None else request.params.n * (1 + alternatives)  # Each choice lists them.
    taken: list[OutputProcessor] = []
    tokens = 0
    for processor in processors:
        tokens += len(processor.request.prompt)
        if taken and tokens > MAX_PROMPT_TOKENS:
            raise FieldError("prompt", f"has over {MAX_PROMPT_TOKENS:,} tokens in all; send fewer at once")
        if tokens * width > MAX_LISTED_TOKENS:
            raise FieldError(
                "prompt_logprobs" if request.lists_prompt_logprobs else "logprobs",
                f"would list over {MAX_LISTED_TOKENS:,} tokens and alternatives for the prompts; ask for "
                "fewer alternatives or choices, or send less at once",
            )
        taken.append(processor)
    return taken
