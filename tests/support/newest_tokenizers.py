"""Runs the product on `tokenizers` 1.x, in a process whose oracles need 0.2x.

`make` installs 1.x into a folder of the environment, from which it is imported under another name.
"""

import functools
import importlib.util
import os
import sys
from pathlib import Path

from support.skipping import require

from fleetwing.sources import token_encoder

FOLDER = Path(os.environ.get("FLEETWING_NEWEST_TOKENIZERS") or Path(sys.prefix, "newest-tokenizers"))


@functools.cache
def library():
    require((FOLDER / "tokenizers").is_dir(), "tokenizers 1.x beside 0.2x, which `make test` installs")
    spec = importlib.util.spec_from_file_location("newest_tokenizers", FOLDER / "tokenizers/__init__.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def use_newest_tokenizers(monkeypatch):
    monkeypatch.setattr(token_encoder, "_library", library())
    monkeypatch.setattr(token_encoder, "_IS_1X", True)
