"""`embed` and `rerank`, and what a model says to anything that it cannot do."""

import asyncio
import json
import logging
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.random_embedders import edit_json, save_embedder, write_json

from fleetwing import LLM, AsyncLLM, ConfigError, EngineError, RequestError
from fleetwing.config import EngineConfig
from fleetwing.frontend.runtime import Runtime
from fleetwing.loader import sizing
from fleetwing.models import load_model

_rng = random.Random(0)
START = "The same few words start many of these texts, and are cached. "
TEXTS = [START * (n % 2) + " ".join(_rng.choices("abcdefg", k=_rng.randint(1, 90))) for n in range(24)]


class DataFrame:
    ndim, shape = 2, (5, 1)

    def __iter__(self):
        return iter(["the column's name"])


def run(llm, texts, **options):
    if "embed" in llm._runtime.tasks:
        return llm.embed(texts, **options)
    return llm.rerank("Which one, of all these many texts, is best?", texts, **options)


@pytest.mark.parametrize("name", ["embedder", "causal embedder", "reranker", "causal reranker"])
def test_a_text_has_the_same_bits_however_it_is_run(folders, llms, name):
    alone = np.concatenate([run(llms[name], [text], cache_salt=str(n)) for n, text in enumerate(TEXTS)])
    assert len(np.unique(alone, axis=0)) == len(TEXTS)
    for options in ({"threads": 2, "max_batch_size": 3, "max_step_tokens": 7}, {"max_step_tokens": 4096}):
        with LLM(folders[name], **{"threads": 1} | options) as llm:
            assert (run(llm, TEXTS) == alone).all() and (run(llm, TEXTS[::-1]) == alone[::-1]).all()
            assert (llm.cache_stats().reused_tokens > 0) == name.startswith("causal")


def test_threads_tokenize_a_long_list_in_order_and_share_the_model(folders):
    texts = [str(n) for n in range(300)]
    with LLM(folders["embedder"], threads=2) as llm, ThreadPoolExecutor(3) as pool:
        parts = list(pool.map(llm.embed, (texts[:100], texts[100:200], texts[200:])))
        assert (llm.embed(iter(texts)) == np.concatenate(parts)).all()
        steps = llm._runtime.engine.status().steps
        with pytest.raises(RequestError, match=r"texts\[300\] has 302 tokens"):
            llm.embed([*texts, "a " * 300, *texts, "a " * 400])
        assert llm._runtime.engine.status().steps == steps


def test_shapes_and_dimensions(llms):
    llm = llms["embedder"]
    whole, cut = llm.embed(TEXTS[:2]), llm.embed(np.array(TEXTS[:2]), dimensions=8)
    assert whole.dtype == cut.dtype == np.float32 and (llm.embed(TEXTS[0], dimensions=64) == whole[:1]).all()
    np.testing.assert_allclose(cut, whole[:, :8] / np.linalg.norm(whole[:, :8], axis=1)[:, None], rtol=1e-6)
    assert llm.embed([]).shape == (0, 64) and llm.embed([], dimensions=8).shape == (0, 8)
    assert llms["reranker"].rerank("q", []).shape == (0,) and llms["reranker"].rerank("q", "a").shape == (1,)


def test_dimensions_only_cuts_a_vector_that_is_not_normalized(tmp_path):
    folder = save_embedder(tmp_path, settings={"truncate_dim": 16})
    modules = folder / "modules.json"
    write_json(modules, json.loads(modules.read_text())[:2])
    with LLM(folder, threads=1) as llm:
        assert (llm.embed("a") == llm.embed("a", dimensions=64)[:, :16]).all()


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", 3], {}, r"texts\[1\] must be a string, not 3"),
        ([[1, 2]], {}, r"texts\[0\] must be a string"),
        (None, {}, "texts must be a string or a list of strings"),
        ({"a", "b"}, {}, "texts must be a string or a list of strings"),
        (DataFrame(), {}, r"texts must be one column of strings, but its shape is \(5, 1\)"),
        (np.array("a"), {}, "texts must be one column of strings"),
        (["a", "é\ud800"], {}, r"texts\[1\] is not valid Unicode"),
        ("a", {"dimensions": 65}, "dimensions must be an integer from 1 to this model's 64"),
        ("a", {"dimensions": 0}, "dimensions must be an integer of at least 1"),
        ("a", {"truncate": "no"}, "truncate must be True or False"),
        ("a", {"prompt_name": "x"}, "prompt_name must be one of 'query', 'passage', not 'x'"),
        ("a", {"adapter": "x"}, "No adapter is named 'x'"),
    ],
)
def test_bad_arguments(llms, texts, options, message):
    with pytest.raises(RequestError, match=message):
        llms["embedder"].embed(texts, **options)


def test_an_adapter_changes_only_the_calls_that_name_it(folders, llms, tmp_path):
    rng, layer = np.random.default_rng(0), "base_model.model.encoder.layer.0.attention.self.value"
    shapes = {f"{layer}.lora_A.weight": (4, 64), f"{layer}.lora_B.weight": (64, 4)}
    tensors = {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["value"]}
    write_json(tmp_path / "adapter_config.json", config)
    with LLM(folders["embedder"], threads=1, adapters={"tuned": tmp_path}) as llm:
        tuned, plain = llm.embed(TEXTS[:2], adapter="tuned"), llm.embed(TEXTS[:2])
    assert (plain == llms["embedder"].embed(TEXTS[:2])).all() and abs(tuned - plain).max() > 0.01


def test_async_calls_give_the_same_and_can_be_cancelled(folders, llms):
    async def main():
        async with AsyncLLM(folders["reranker"], threads=1) as llm:
            assert (await llm.rerank("q", TEXTS) == llms["reranker"].rerank("q", TEXTS)).all()
        async with AsyncLLM(folders["embedder"], threads=1, max_batch_size=2) as llm:
            engine, task = llm._runtime.engine, asyncio.create_task(llm.embed(["a"] * 5000))
            while not engine.status().steps:
                await asyncio.sleep(0)
            task.cancel()
            assert (await llm.embed(TEXTS, dimensions=8) == llms["embedder"].embed(TEXTS, dimensions=8)).all()
            assert task.cancelled() and engine.status().steps < 1000 and not engine.status().waiting
            with pytest.raises(RequestError, match="cannot generate text"):
                await llm.chat([{"role": "user", "content": "a"}])
        with pytest.raises(EngineError, match="closed"):
            await llm.embed("a")

    asyncio.run(main())


def test_a_model_says_what_it_cannot_do(llms, tiny_folder):
    embedder, chat = llms["embedder"], [{"role": "user", "content": "a"}]
    for method, given in [
        ("generate", "a"),
        ("chat", chat),
        ("stream", "a"),
        ("stream", chat),
        ("pin_prefix", "a"),
    ]:
        with pytest.raises(RequestError, match="an embedding model: it can embed texts, but cannot generate"):
            getattr(embedder, method)(given)
    with pytest.raises(RequestError, match=r"cannot rerank documents\. That takes a reranker"):
        embedder.rerank("a", ["b"])
    with pytest.raises(RequestError, match="a reranker: it can rerank documents, but cannot embed"):
        llms["reranker"].embed("a")
    with LLM(tiny_folder, threads=1) as llm, pytest.raises(RequestError, match="a text generator: it can"):
        llm.embed([])


FOR_GENERATION = {"thinking_tags": "<a>,<b>", "speculation": "mtp", "draft_steps": 2, "tpot_target": 0.1}
FOR_A_CACHE = {"chat_template": "{{ 1 }}", "kv_host_memory": "1MB", "attention_window": 16}


@pytest.mark.parametrize("name", [*FOR_GENERATION, *FOR_A_CACHE])
def test_an_option_that_would_change_nothing_is_refused(folders, name):
    with pytest.raises(ConfigError, match=f"{name} would change nothing, as this model generates no text"):
        LLM(folders["embedder"], **{name: (FOR_GENERATION | FOR_A_CACHE)[name]})


def test_only_the_weights_show_that_an_embedder_with_a_chat_models_config_has_no_head(folders, tmp_path):
    folder = shutil.copytree(folders["causal embedder"], tmp_path / "model")
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"], tie_word_embeddings=True)
    with pytest.raises(ConfigError, match="chat_template, thinking_tags would change nothing"):
        LLM(folder, chat_template="{{ messages[0].content }}", thinking_tags="<a>,<b>")


def test_a_larger_budget_never_allows_shorter_texts(monkeypatch, folders):
    model, config = load_model(folders["embedder"]), EngineConfig()
    fitting = {8192: 0, 4096: 1120, 2048: 2048}  # what fits beside the scratch for each length
    monkeypatch.setattr(sizing, "_context_that_fits", lambda model, *_: fitting[model.trained_context])
    assert sizing.shortened_to_fit(replace(model, trained_context=8192), config, True).trained_context == 2048


def test_a_server_drops_those_options_and_a_causal_model_keeps_its_cache(folders, caplog):
    config = EngineConfig.resolve(
        threads=1, stage_policy="latency-first", kv_host_memory="1MB", **FOR_GENERATION
    )
    for name, kept in (("embedder", 0), ("causal embedder", 1_000_000)):
        caplog.clear()
        served = EngineConfig(**vars(config) | {"is_served": True})
        with caplog.at_level(logging.INFO, "fleetwing"), closing(Runtime(folders[name], served)) as runtime:
            assert (runtime.config.kv_host_memory, runtime.config.speculation) == (kept, None)
        assert sum("Going without thinking_tags, tpot_target" in line for line in caplog.messages) == 1
