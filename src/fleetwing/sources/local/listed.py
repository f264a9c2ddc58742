"""`ListedSource`: a GGUF model whose parts and tower a manifest lists, whatever their files are called."""

from fleetwing.sources.gguf.header import read_header
from fleetwing.sources.gguf.source import GGUFSource
from fleetwing.sources.local.model import LocalModel


class ListedSource(GGUFSource):
    """Gives each file the name by which `GGUFSource` knows its role."""

    def __init__(self, model: LocalModel, is_draft: bool) -> None:
        count = len(model.parts)
        files = {
            f"model-{number:05}-of-{count:05}.gguf" if count > 1 else "model.gguf": part
            for number, part in enumerate(model.parts, 1)
        }
        files |= {"mmproj.gguf": model.tower} if model.tower else {}
        first = next(iter(files))
        super().__init__(model.path.parent, first, files, lambda name: read_header(files[name]), is_draft)
