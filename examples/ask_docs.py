"""Answers a question about a folder of Markdown files with LangChain, from one Fleetwing server.

    pip install langchain-openai langchain-cohere langchain-text-splitters numpy
    fleetwing serve HuggingFaceTB/SmolLM2-1.7B-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
        cross-encoder/ms-marco-MiniLM-L6-v2
    python examples/ask_docs.py docs "Which port does the server listen on by default?"
"""

import argparse
from pathlib import Path

from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langchain_text_splitters import MarkdownTextSplitter

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("questions", nargs="+")
parser.add_argument("--server", default="http://127.0.0.1:8000")
arguments = parser.parse_args()

openai = {"base_url": f"{arguments.server}/v1", "api_key": "unused"}
chat = ChatOpenAI(model="SmolLM2-1.7B-Instruct", temperature=0, max_tokens=100, **openai)
cutting = {"extra_body": {"truncate": True}}  # Some pieces of tables exceed the embedder's 256 tokens.
# Left to itself, this client sends the token ids of OpenAI's own models.
embedder = OpenAIEmbeddings(
    model="all-MiniLM-L6-v2", check_embedding_ctx_length=False, model_kwargs=cutting, **openai
)
reranker = CohereRerank(model="ms-marco-MiniLM-L6-v2", base_url=arguments.server, cohere_api_key="unused")

files = sorted(arguments.folder.glob("*.md"))
pieces = MarkdownTextSplitter(chunk_size=500, chunk_overlap=50).create_documents(
    [file.read_text(encoding="utf-8") for file in files], [{"file": file.name} for file in files]
)
store = InMemoryVectorStore.from_documents(pieces, embedder)

for question in arguments.questions:
    best = reranker.compress_documents(store.similarity_search(question, k=30), question)
    context = "\n\n".join(piece.page_content for piece in best)
    answer = chat.invoke(f"{context}\n\nAnswer in one sentence, from the text above: {question}")
    print(f"{question}\n{answer.text} ({', '.join(piece.metadata['file'] for piece in best)})\n")
