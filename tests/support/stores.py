"""A home folder with other programs' models in it, laid out as those programs do."""

import hashlib
import json
import os

import gguf
import numpy as np
import tokenizers

from fleetwing.sources.local import ollama

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_PLACES = ("XDG_CACHE_HOME", "HF_HOME", "HUGGINGFACE_HUB_CACHE", "OLLAMA_MODELS", "LLAMA_CACHE")


def private_home(home, monkeypatch):
    """From here on, no store of this machine's can be reached."""
    home.mkdir()
    for name in _PLACES:
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "USERPROFILE", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setenv("FLEETWING_CACHE", str(home / "ours"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(ollama, "SERVICE_STORES", (str(home / "service"),))
    return home


def tiny_gguf(file, seed=0, architecture="llama"):
    """The bytes of a random Llama of one layer."""
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "<|end|>"]
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_block_count(1)
    writer.add_context_length(256)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(64)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * 257 + [3])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(257)
    writer.add_chat_template(TEMPLATE)
    random = np.random.default_rng(seed)
    shapes = {
        "token_embd": (258, 64),
        "output_norm": (64,),
        "blk.0.attn_norm": (64,),
        "blk.0.ffn_norm": (64,),
    }
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = 64, 64
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.2, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file.read_bytes()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def put_ollama(store, name, config="{}", **layers):
    """`name` is HOST/NAMESPACE/MODEL/TAG, or only its end."""

    def blob(content):
        digest = hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()
        return {
            "digest": f"sha256:{digest}",
            "size": put(store / f"blobs/sha256-{digest}", content).stat().st_size,
        }

    listed = [
        blob(each) | {"mediaType": f"application/vnd.ollama.image.{kind}"} for kind, each in layers.items()
    ]
    parts = ["registry.ollama.ai", "library"][: 3 - name.count("/")]
    manifest = {"schemaVersion": 2, "config": blob(config), "layers": listed or None}
    return put(store.joinpath("manifests", *parts, name), json.dumps(manifest))


def put_snapshot(store, repo, files, commit="a" * 40, ref="main"):
    storage = store / f"models--{repo.replace('/', '--')}"
    for name, content in files.items():
        blob = put(storage / "blobs" / hashlib.sha256(content).hexdigest(), content)
        (link := storage / "snapshots" / commit / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    if ref:
        put(storage / "refs" / ref, commit)
    return storage


def state(*folders):
    """All that a change under these folders would alter."""
    stats = ((path, path.lstat()) for folder in folders for path in (folder, *folder.rglob("*")))
    return {path: (status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in stats}
