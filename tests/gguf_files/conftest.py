from types import SimpleNamespace

import pytest
from gguf_files.making import Converter, name_the_tokenizer, q4_k_m, rewrite
from support.random_models import save_random_llama
from support.random_vision_models import TOKEN_IDS, VOCAB_SIZE, save_tokenizer


@pytest.fixture(scope="session")
def convert(tmp_path_factory):
    with (tmp_path_factory.mktemp("converter") / "log").open("w") as log:
        converter = Converter(log)
        with converter.process:
            yield converter


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, convert):
    """A random Llama that is wide enough for every type: its folder, and its files in F16 and as Q4_K_M."""
    root = tmp_path_factory.mktemp("tiny-gguf")
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 512,
        "vocab_size": VOCAB_SIZE,
        "tie_word_embeddings": False,
    }
    folder = save_random_llama(
        root / "folder", **sizes, bos_token_id=None, eos_token_id=TOKEN_IDS["<|im_end|>"]
    )
    save_tokenizer(folder, "qwen_vl")
    name_the_tokenizer(folder)
    f16 = convert(folder, root / "tiny-f16.gguf")
    return SimpleNamespace(folder=folder, f16=f16, quantized=rewrite(f16, root / "tiny-Q4_K_M.gguf", q4_k_m))
