"""OpenAI's batch input and output files: one JSON object a line."""

import json
from collections.abc import Iterable, Iterator, Sequence

from fleetwing.batch.jobs import Answer, Chat, Job, Record, Rejected
from fleetwing.batch.openai_requests import LineReader
from fleetwing.batch.openai_responses import chat_completion, text_completion
from fleetwing.batch.strict_json import JsonError, parse_json
from fleetwing.errors import RequestError

_ID_PREFIX = "batch_req_"


class OpenAiBatchFile:
    def __init__(self, lines: Iterable[tuple[int, str]]) -> None:
        """Takes the lines that are not blank, each with its number."""
        self._reader = LineReader()
        self._line_numbers: list[int] = []
        self._custom_ids: list[str | None] = []
        self._line_of_id: dict[str, int] = {}
        self.entries = [self._read_line(number, line) for number, line in lines]
        self.batch_size = 1
        self.ignored_keys = self._reader.validator.ignored_keys
        self.models_named = self._reader.models_named

    def _read_line(self, number: int, line: str) -> Job | Rejected:
        custom_id = None
        try:
            fields = parse_json(line, first_line=number)
            if isinstance(fields, dict) and isinstance(fields.get("custom_id"), str):
                custom_id = fields["custom_id"]
                if (first := self._line_of_id.setdefault(custom_id, number)) != number:
                    raise RequestError(f"custom_id: already used on line {first}; give each line its own")
            return self._reader.read(fields)
        except JsonError as error:
            return Rejected(str(error))
        except RequestError as error:
            return Rejected(f"line {number}: {error}")
        finally:
            self._line_numbers.append(number)
            self._custom_ids.append(custom_id)

    def label(self, index: int) -> str:
        return f"line {self._line_numbers[index]}"

    def answered(self, index: int, answer: Answer, fingerprint: str) -> Record:
        job = self.entries[index]
        assert isinstance(job, Job)
        respond = chat_completion if isinstance(job.prompt, Chat) else text_completion
        return _record(fingerprint, 200, respond(answer, fingerprint), None)

    def failed(self, error: str, fingerprint: str) -> Record:
        # Readers of these files look for a failure in one place or the other, so it is in both.
        body = {"error": {"message": error, "type": "invalid_request_error", "param": None, "code": None}}
        return _record(fingerprint, 400, body, {"code": "invalid_request", "message": error})

    def text_of(self, record: Record) -> str:
        [choice] = record["response"]["body"]["choices"]
        return str(choice["message"]["content"] if "message" in choice else choice["text"])

    def write(self, records: Sequence[Record]) -> Iterator[str]:
        for record, custom_id in zip(records, self._custom_ids, strict=True):
            # ASCII only, since some readers split lines at U+2028 and its kin.
            yield json.dumps(record | {"custom_id": custom_id}, allow_nan=False) + "\n"

    def read_answered(self, output: str) -> dict[str, Record]:
        records = (json.loads(line) for line in output.split("\n") if line.strip())
        return {record["id"].removeprefix(_ID_PREFIX): record for record in records if not record["error"]}


def _record(fingerprint: str, status: int, body: Record, error: Record | None) -> Record:
    return {
        "id": _ID_PREFIX + fingerprint,
        "custom_id": None,
        "response": {"status_code": status, "request_id": f"req_{fingerprint}", "body": body},
        "error": error,
    }
