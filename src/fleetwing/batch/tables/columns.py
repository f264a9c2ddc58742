"""`AnswerColumns`: the columns that a run adds to a table, and their cells for each record."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from fleetwing.batch.items import ORIGIN, Record
from fleetwing.batch.tables.cells import json_text
from fleetwing.batch.tables.request import TableRequest
from fleetwing.batch.tables.table import Column, unused_names
from fleetwing.params import has_constraint

_KINDS: dict[str, type] = {"string": str, "integer": int, "number": float, "boolean": bool}
_PROBABILITY_DIGITS = 6


class AnswerColumns:
    """The answer, a label and its probability, a schema's properties or a vector; and last an error."""

    def __init__(
        self, request: TableRequest, taken: Iterable[str], fits: Callable[[Any], bool] | None = None
    ) -> None:
        """`taken` has the table's own names. `fits` tests a value, if the output limits its cells."""
        self._request, self._fits = request, fits
        schema = request.params.json_schema
        self._schema = json.loads(schema) if isinstance(schema, str) else None
        self._properties = _properties(self._schema) if self._schema else {}
        if request.task == "embed":
            wanted = [Column("embedding", np.ndarray)]
        elif request.params.choice:
            wanted = [Column("label", str), Column("probability", float)]
        elif self._schema is not None:
            named = self._properties or {"answer": self._schema}
            wanted = [Column(name, _kind(each, self._schema)) for name, each in named.items()]
        else:
            wanted = [Column("answer", str)]
        self.answer_width = len(wanted)
        self._has_reasoning = request.thinks and request.task == "generate"
        wanted += [*[Column("reasoning", str)] * self._has_reasoning, Column("error", str)]
        names = unused_names((column.name for column in wanted), taken)
        self.columns = [column._replace(name=name) for column, name in zip(wanted, names, strict=True)]
        self.renamed = {old.name: new for old, new in zip(wanted, names, strict=True) if old.name != new}

    def cells(self, record: Record) -> list[Any]:
        """A cell for each column. A row with no answer has only its error, and a cut text has both."""
        values, error = self._values(record)
        cells = [*(values or [None] * self.answer_width), *[record.get("reasoning")] * self._has_reasoning]
        if self._fits and not all(map(self._fits, cells)):
            cells = [cell if self._fits(cell) else None for cell in cells]
            error = "too long for a workbook's cell; write CSV, JSONL or Parquet"
        return [*cells, error]

    def _values(self, record: Record) -> tuple[list[Any] | None, str | None]:
        if "error" in record:
            return None, record["error"]
        if "vector" in record:
            return [np.frombuffer(base64.b64decode(record["vector"]), "<f4").copy()], None
        text, params = record["text"], self._request.params
        if record.get("is_cut"):
            limit = "max_model_len" if "cut_at" in record[ORIGIN] else "max_tokens"
            why = f"cut short after {record['tokens']:,} tokens; raise {limit}"
            return None if has_constraint(params) else [text], why
        if params.choice:
            if isinstance(probability := record.get("probability"), int | float):
                return [text, round(float(probability), _PROBABILITY_DIGITS)], None
            return None, f"the reply ended before it was one of the choices: {text[:200]!r}"
        if self._schema is None:
            return [text], None
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return None, f"the reply is not valid JSON: {text[:200]!r}"
        if not self._properties:
            return [value], None
        if not isinstance(value, dict):
            return None, f"the reply is not an object: {text[:200]!r}"
        others = {key: item for key, item in value.items() if key not in self._properties}
        error = f"no column for {json_text(others)[:1000]}" if others else None
        return [value.get(name) for name in self._properties], error


def _branches(schema: Any, root: dict[str, Any], seen: set[int]) -> Iterator[dict[str, Any]]:
    """A schema, and all those that it refers to or combines."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    if isinstance(pointer := schema.get("$ref"), str) and pointer.startswith("#"):
        target: Any = root
        with suppress(LookupError, TypeError):
            for key in pointer.split("/")[1:]:
                target = target[key.replace("~1", "/").replace("~0", "~")]
            yield from _branches(target, root, seen)
    for key in ("allOf", "anyOf", "oneOf", "then", "else"):
        for each in inner if isinstance(inner := schema.get(key), list) else [inner]:
            yield from _branches(each, root, seen)


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for branch in _branches(schema, schema, set()):
        if isinstance(properties := branch.get("properties"), dict):
            found |= {name: found.get(name, each) for name, each in properties.items()}
    return found


def _kind(schema: Any, root: dict[str, Any]) -> type | None:
    """The one type that a schema declares besides null, if it is a simple one."""
    declared = [branch["type"] for branch in _branches(schema, root, set()) if "type" in branch]
    types = {str(each) for entry in declared for each in (entry if isinstance(entry, list) else [entry])} - {
        "null"
    }
    return _KINDS.get(types.pop()) if len(types) == 1 else None
