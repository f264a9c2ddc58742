"""The first token after a picture, beside `transformers` in fp32, and after a second question.

Both engines start from the same JPEG file, use the same tiles and threads, and take turns. Each round has a
new picture. The targets are 1.5x sooner than `transformers`, and a second question 10x sooner than the first.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from benchmarks.shared.options import add_common, positive
from benchmarks.shared.report import Table, figure, note
from benchmarks.shared.turns import ratios, take_turns
from fleetwing import LLM, SamplingParams

QUESTIONS = ("What does the text say?", "Which colour is the background?")


def draw(path: Path, number: int, size: tuple[int, int]) -> None:
    """Noise makes every tile new, so that none is found in a cache."""
    noise = Image.effect_noise((size[0] // 8, size[1] // 8), 12).resize(size)
    image = Image.blend(noise.convert("RGB"), Image.new("RGB", size, "lightyellow"), 0.7)
    font = ImageFont.load_default(size[0] // 8)
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), f"HARBOUR {number}", "black", font, anchor="mm")
    image.save(path, quality=90)


def chat(image: object, question: str) -> list[dict[str, Any]]:
    return [
        {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}
    ]


class Peer:
    def __init__(self, model: str, threads: int) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        self._processor = transformers.AutoProcessor.from_pretrained(model)
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)

    def ask(self, path: Path) -> tuple[float, list[int]]:
        start = perf_counter()
        messages = chat(Image.open(path), QUESTIONS[0])
        inputs = self._processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        self._model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return perf_counter() - start, inputs["input_ids"][0].tolist()


def ask(llm: LLM, path: Path, question: str) -> tuple[float, list[int]]:
    start = perf_counter()
    [result] = llm.chat(chat(path, question), SamplingParams(max_tokens=1, temperature=0))
    assert result.error is None, result.error
    return perf_counter() - start, result.prompt_token_ids


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="HuggingFaceTB/SmolVLM-256M-Instruct", rounds=3)
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--pixels", type=positive, nargs=2, default=(1024, 1024), metavar=("WIDTH", "HEIGHT"))


def main(arguments: argparse.Namespace) -> None:
    peer, numbers = Peer(arguments.model, arguments.threads), itertools.count(1)
    with (
        LLM(arguments.model, quantization=arguments.quantization, threads=arguments.threads) as llm,
        tempfile.TemporaryDirectory() as folder,
    ):
        path = Path(folder, "picture.jpg")
        draw(path, 0, (1024, 128))  # The warm-up has few tiles.
        peer.ask(path)
        ask(llm, path, QUESTIONS[0])

        def one_round() -> tuple[float, float, float]:
            draw(path, next(numbers), tuple(arguments.pixels))
            theirs, expected = peer.ask(path)
            (first, ids), (second, _) = (ask(llm, path, question) for question in QUESTIONS)
            assert ids == expected, "The two engines read different prompts"
            note(f"{len(ids):,} tokens")
            return theirs, first, second

        [rounds] = take_turns("seconds", {"picture": one_round}, arguments.rounds).values()
    theirs, first, second = zip(*rounds, strict=True)
    table = Table("First token", "Seconds:", "")
    table.add("`transformers`, fp32", figure(median(theirs)), "")
    table.add("Fleetwing", figure(median(first)), f"{median(ratios(theirs, first)):.1f}x sooner")
    again = f"{median(ratios(first, second)):.0f}x sooner again"
    table.add("Fleetwing, a second question about the same image", f"{median(second):.3f}", again)
