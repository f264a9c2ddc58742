"""`text_offset` counts the characters of the text, whatever bytes and special tokens lie behind them."""

import json

import pytest
from tokenizers import Tokenizer as Library
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from fleetwing import SamplingParams
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.protocols.openai.bodies import OpenAIRequest
from fleetwing.protocols.openai.completions import CompletionProtocol
from fleetwing.results import Output, Result
from fleetwing.sources.huggingface import HuggingFaceSource

CATS = "猫が好き, cats"


def offsets_by_token(server, **body):
    """From a whole response, having checked that a stream gives the same."""
    [choice] = server.call("POST", "/v1/completions", body).body["choices"]
    events = server.call("POST", "/v1/completions", body | {"stream": True}).text.split("\n\n")[:-2]
    parts = [json.loads(event.removeprefix("data: "))["choices"][0]["logprobs"] for event in events]
    scores = choice["logprobs"]
    assert {key: [each for part in parts if part for each in part[key]] for key in scores} == scores
    return choice["text"], list(zip(scores["tokens"], scores["text_offset"], strict=True))


@pytest.mark.parametrize("as_ids", [False, True])
def test_in_a_prompt(server, as_ids):
    prompt = f"{CATS}<|im_end|>!"
    sent = server.runtime.tokenizer.encode(prompt) if as_ids else prompt
    _, offsets = offsets_by_token(server, prompt=sent, echo=True, logprobs=0, max_tokens=0)
    assert offsets[-4:] == [(",", 4), (" cats", 5), ("<|im_end|>", 10), ("!", 20)]
    assert sorted({at for _, at in offsets[:-4]}) == [0, 1, 2, 3]


@pytest.mark.parametrize("echo", [False, True])
def test_in_a_reply_that_a_stop_string_cuts(server, echo):
    body = {"prompt": "好", "choice": [CATS + " and dogs too"], "stop": " and dogs", "max_tokens": 40}
    text, offsets = offsets_by_token(server, **body, echo=echo, logprobs=0, temperature=0)
    assert text == "好" * echo + CATS
    assert dict(offsets)[","] == 1 + 4
    assert [at for _, at in offsets] == sorted(at for _, at in offsets)
    assert offsets[-1][1] == 1 + len(CATS)


def test_with_a_bos_a_first_space_and_a_normalizer(tmp_path):
    words = ["<s>", "</s>", "▁café", "▁au", "▁lait"]
    library = Library(models.WordLevel({word: id for id, word in enumerate(words)}))
    library.add_special_tokens(words[:2])
    library.normalizer, library.decoder = normalizers.NFC(), decoders.Metaspace()
    library.pre_tokenizer = pre_tokenizers.Metaspace()
    library.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(HuggingFaceSource(tmp_path))

    def offsets(prompt, text, token_ids):
        ids = tokenizer.encode(prompt)
        output = Output(text=text, token_ids=token_ids, logprobs=[0.0] * len(token_ids), finish_reason="stop")
        scores = {"prompt_logprobs": [0.0] * len(ids), "prompt_top_logprobs": [{}] * len(ids)}
        request = OpenAIRequest(params=SamplingParams(logprobs=0), prompts=[prompt], echo=True)
        result = Result(outputs=[output], prompt_token_ids=ids, **scores)
        [choice] = CompletionProtocol(request, "id", "m", tokenizer).reply_object([result])["choices"]
        return choice["logprobs"]["text_offset"]

    assert offsets("cafe\u0301 au", " lait", [0, 4, 1]) == [0, 0, 5, 8, 8, 13]
    assert offsets("<s>", "au lait", [3, 4]) == [0, 3, 5]
