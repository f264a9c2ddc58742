"""Answers questions from a folder of notes that is too large for a model to read at once.

    python examples/ask_docs.py docs "Which port does the server listen on by default?"

An embedder finds passages near the question, a reranker picks the best, and a chat model reads those.
For a folder that fits the context, `fleetwing chat --file FOLDER` is enough.
"""

import argparse
import textwrap
from pathlib import Path

from fleetwing import LLM, SamplingParams

PASSAGE_CHARS, CANDIDATES, PASSAGES_READ = 600, 30, 3

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path, help="Its .md and .txt files are read, in subfolders too.")
parser.add_argument("questions", nargs="+")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
arguments = parser.parse_args()

names, passages = [], []
for path in sorted(arguments.folder.rglob("*")):
    name = path.relative_to(arguments.folder)
    is_hidden = any(part.startswith(".") for part in name.parts)
    if path.suffix.lower() in (".md", ".txt") and path.is_file() and not is_hidden:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        for passage in textwrap.wrap(text, PASSAGE_CHARS, replace_whitespace=False):
            names.append(name.as_posix())
            passages.append(passage)
if not passages:
    parser.error(f"{arguments.folder} has no .md or .txt file with text in it")

with LLM(arguments.embedder) as embedder, LLM(arguments.reranker) as reranker, LLM(arguments.model) as llm:
    vectors = embedder.embed(passages, truncate=True)
    for question in arguments.questions:
        near = (vectors @ embedder.embed([question])[0]).argsort()[::-1][:CANDIDATES]
        scores = reranker.rerank(question, [passages[index] for index in near], truncate=True)
        best = near[scores.argsort()[::-1][:PASSAGES_READ]]
        context = "\n\n".join(passages[index] for index in best)
        prompt = f"{context}\n\nAnswer in one sentence, from the text above: {question}"
        [result] = llm.chat(
            [{"role": "user", "content": prompt}], SamplingParams(max_tokens=100, temperature=0)
        )
        sources = ", ".join(dict.fromkeys(names[index] for index in best))
        print(f"{question}\n{result.outputs[0].text} ({sources})\n")
