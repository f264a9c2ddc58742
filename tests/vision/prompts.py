"""Takes a prompt with images through a processor, and then through a back end or `LLM`."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import torch
from backends.running import chunks, log_softmax, scattered_table, step_for
from vision.oracles import oracle_logprobs, oracle_processor, prompt_for

from fleetwing import LLM, SamplingParams
from fleetwing.engine.media import MediaLayout
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.frontend.vision import load_processor
from fleetwing.frontend.vision.images import load_image
from fleetwing.models import load_model
from fleetwing.sources.config import read_json


def prepare(model, text, images, processor=None):
    encode = functools.partial(Tokenizer(model.source).encode, add_special_tokens=False)
    return (processor or load_processor(model)).prepare(text, list(map(load_image, images)), encode)


def as_rows(pixel_values, family, patch, merge):
    """The oracle's pixels, in the order of our rows."""
    if family == "qwen_vl":
        return pixel_values.reshape(-1, 3, 2, patch**2)[:, :, 0].swapaxes(1, 2).reshape(-1, 3 * patch**2)
    side = pixel_values.shape[-1] // patch // merge
    tiles = pixel_values.reshape(-1, 3, side, merge, patch, side, merge, patch)
    return tiles.transpose(0, 2, 5, 3, 6, 4, 7, 1).reshape(-1, 3 * patch**2)


def gemma4_rows(pixel_values, places, merge):
    """Without the padding, and centred as the oracle's tower would."""
    rows = []
    for patches, (x, y) in zip(pixel_values, places.swapaxes(1, 2), strict=True):
        order = np.lexsort([x, y, x // merge, y // merge])
        rows.append(2 * patches[order[x[order] >= 0]] - 1)
    return np.concatenate(rows)


def pixels_of(piece, patch, merge):
    """Without position embeddings or a class token, and with any windows undone."""
    given = piece.load()
    tokens = given.features[: piece.length * merge**2, : 3 * patch**2].reshape(piece.length, -1)
    return (tokens if given.order is None else tokens[given.order]).reshape(-1, 3 * patch**2)


def assert_as_the_oracle(model, family, images):
    processor, text = load_processor(model), prompt_for(family, images)
    ids, media = prepare(model, text, images, processor)
    oracle = oracle_processor(family, model.source.path, media[0].length)
    expected = oracle(text=[text], images=images, return_tensors="np")
    assert ids == expected["input_ids"][0].tolist()
    assert sum(piece.opens_image for piece in media) == len(images)
    covered = [index for piece in media for index in range(piece.start, piece.end)]
    # Gemma 3's `image_token_id` is the token that opens an image.
    [placeholder] = oracle.image_token_ids if family == "gemma3" else [oracle.image_token_id]
    assert covered == [index for index, token in enumerate(ids) if token == placeholder]
    patch, merge = processor.patchifier.size, processor.patchifier.merge
    rows = [pixels_of(piece, patch, merge) for piece in media]
    if family == "gemma4":
        pixels = gemma4_rows(expected["pixel_values"], expected["image_position_ids"], merge)
    else:
        pixels = as_rows(expected["pixel_values"], family, patch, merge)
    np.testing.assert_allclose(np.concatenate(rows), pixels, rtol=1e-5, atol=1e-5)


def chat_differences(folder, family, oracle, chat, images, max_tokens):
    """Through `LLM`: the answer, and how far each token of it and of the prompt, and its rivals, are off."""
    placeholder = oracle.config.image_token_id
    params = SamplingParams(
        max_tokens=max_tokens, temperature=0, logprobs=20, prompt_logprobs=20, logit_bias={placeholder: -100}
    )
    with LLM(folder, quantization="none", threads=1, speculation="off") as llm:
        [result] = llm.chat([chat], params)
    [output], tokens_per_tile = result.outputs, getattr(load_processor(load_model(folder)), "tokens", None)
    processor = oracle_processor(family, folder, tokens_per_tile)
    template = read_json(folder / "chat_template.json")["chat_template"]
    text = processor.tokenizer.apply_chat_template(
        chat, chat_template=template, add_generation_prompt=True, tokenize=False
    )
    inputs = dict(processor(text=[text], images=images, return_tensors="pt"))
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()

    ids = result.prompt_token_ids + output.token_ids
    inputs |= {"input_ids": torch.tensor([ids]), "attention_mask": None}
    for key in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[key] = (inputs["input_ids"] == placeholder).int()
    scores = result.prompt_logprobs[1:] + output.logprobs
    rivals = result.prompt_top_logprobs[1:] + output.top_logprobs
    rows = zip(oracle_logprobs(oracle, inputs)[:-1], ids[1:], scores, rivals, strict=True)
    return output, [
        abs(row[token] - logprob)
        for row, own, score, top in rows
        for token, logprob in (top | {own: score}).items()
    ]


def logprobs_of(runner, ids, media, sizes=(27, 1, 32, 1, 1), adapter=None):
    """Chunks end inside images where they may, and single tokens follow them as in decoding."""
    table, layout, slots = scattered_table(len(ids)), MediaLayout(media), [] if adapter is None else [adapter]
    runner.store.allocate([len(table)] * len(runner.store.groups))
    outputs = {piece.start: runner.encode(piece.load(), *slots) for piece in media}
    ends = {run.stop if (run := layout.unbroken_at(end)) else end for _, end in chunks(ids, sizes)}
    logits = []
    for start, end in itertools.pairwise([0, *sorted(ends)]):
        step = step_for(runner, ids[start:end], end, table)
        layout.attach(step, 0, start, end, outputs)
        step.shifts, step.adapters = layout.shifts(start, end), slots
        for first in range(0, end - start, 32):  # A runner gives the logits of so many rows at most.
            logits.append(runner.logits(replace(step, samples=step.samples[first : first + 32])))
    return log_softmax(np.concatenate(logits))
