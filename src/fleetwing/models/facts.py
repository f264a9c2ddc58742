"""What a list of models shows of each."""

from typing import NamedTuple, Self

from fleetwing.models import Model


class ModelFacts(NamedTuple):
    """The family and the sizes of a model, which tracing has found without reading a weight."""

    family: str = ""
    file_format: str = ""
    parameters: int = 0
    hidden_size: int = 0
    trained_context: int = 0
    file_bytes: int = 0
    modified: float = 0.0  # when its weights were last written

    @classmethod
    def of(cls, model: Model) -> Self:
        files = [path.stat() for path in model.source.weight_files()]
        names = {name for tensor in model.program.all_tensors() for name in tensor.names}
        return cls(
            family=str(model.source.config.as_dict().get("model_type", "")),
            file_format=model.source.format_name,
            parameters=model.checkpoint.size(names),
            hidden_size=model.program.hidden_size,
            trained_context=model.trained_context,
            file_bytes=sum(each.st_size for each in files),
            modified=max((each.st_mtime for each in files), default=0.0),
        )
