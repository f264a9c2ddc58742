"""Every file that a user may have saved is read alike, whichever part of the product reads it."""

import json
import re
import shutil
from pathlib import Path

import pytest

import fleetwing
from fleetwing import LLM, ModelError, SamplingParams

CHAT = [{"role": "user", "content": "Héllo 世界"}]
TEMPLATE = "{% for m in messages %}\n» {{ m.content }}\n{% endfor %}\n"


def answer(folder, template):
    with LLM(folder, chat_template=template, threads=1) as llm:
        [result] = llm.chat(CHAT, SamplingParams(max_tokens=2))
    return result.prompt_token_ids, result.outputs[0].token_ids


def test_a_model_and_a_template_saved_by_powershell_answer_the_same(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "own.jinja").write_text(TEMPLATE, encoding="utf-8")
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-16", newline="\r\n")
    assert answer(folder, folder / "own.jinja") == answer(tiny_folder, TEMPLATE)


def test_a_model_file_in_a_legacy_encoding_is_refused_at_its_line(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    config = {"by": "José"} | json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config, indent=1, ensure_ascii=False), encoding="cp1252")
    with pytest.raises(ModelError, match=r"config.json.*line 2, column 12: not valid UTF-8"):
        LLM(folder)


def test_one_module_knows_about_encodings():
    package = Path(fleetwing.__file__).parent
    knows = re.compile(r"detect_encoding|utf-8-sig|BOM_UTF")
    found = [path.name for path in package.rglob("*.py") if knows.search(path.read_text(encoding="utf-8"))]
    assert found == ["unicode.py"]
