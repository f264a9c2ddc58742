"""Runs llama.cpp's converters, one for each line of JSON on standard input, so that PyTorch loads only once.

A line is a script's name and its arguments. The answer is a line with the error, or null.
"""

import json
import runpy
import sys
import traceback

source, answers = sys.argv[1], sys.stdout
sys.path[:1], sys.stdout = [source, f"{source}/gguf-py"], sys.stderr

from conversion.base import ModelBase, ModelType, TextModel  # noqa: E402

name_of = TextModel.get_vocab_base_pre
# It knows tokenizers by a hash. The tiny one of our random models splits text as GPT-2's does.
TextModel.get_vocab_base_pre = lambda self, known: "gpt-2" if len(known) < 1000 else name_of(self, known)

for line in sys.stdin:
    sys.argv, error = json.loads(line), None
    try:
        runpy.run_path(f"{source}/{sys.argv[0]}", run_name="__main__")
    except (Exception, SystemExit):
        error = traceback.format_exc()
    for model in ModelBase._model_classes[ModelType.TEXT].values():  # Its options for MTP stay on the class.
        model.no_mtp = model.mtp_only = False
    print(json.dumps(error), file=answers, flush=True)
