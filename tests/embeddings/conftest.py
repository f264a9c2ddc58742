from contextlib import ExitStack

import pytest
from support.random_embedders import save_causal_reranker, save_embedder, save_reranker

from fleetwing import LLM

PROMPTS = {"prompts": {"query": "query: ", "passage": "passage: "}}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "embedder": save_embedder(new("embedder"), settings=PROMPTS),
        "causal embedder": save_embedder(new("causal"), "qwen3", "lasttoken"),
        "reranker": save_reranker(
            new("reranker"), sentence_transformers={"activation_fn": "torch.nn.Identity"}
        ),
        "causal reranker": save_causal_reranker(new("judge")),
    }


@pytest.fixture(scope="session")
def llms(folders):
    with ExitStack() as stack:
        yield {name: stack.enter_context(LLM(folder, threads=1)) for name, folder in folders.items()}
