"""Flags reach the settings classes by name, so a renamed parameter must not leave its flag unread."""

import ast
import inspect
from dataclasses import fields

import pytest

from fleetwing.cli.chat import chat
from fleetwing.cli.file_run import FileRun
from fleetwing.cli.llm_inference import llm_inference
from fleetwing.cli.main import main
from fleetwing.cli.run import run
from fleetwing.cli.serve import serve
from fleetwing.cli.table_flags import TableFlags
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.params import SamplingParams
from fleetwing.server import app
from fleetwing.server.settings import ServerSettings


@pytest.mark.parametrize(
    ("command", "filled"),
    [
        (chat, [SamplingParams]),
        (run, [FileRun, TableFlags, SamplingParams, ClusterSettings]),
        (llm_inference, [FileRun]),
        (serve, [ServerSettings, ClusterSettings]),
    ],
)
def test_each_parameter_is_read_or_names_a_field(command, filled):
    [function] = ast.parse(inspect.getsource(command)).body
    read = {node.id for line in function.body for node in ast.walk(line) if isinstance(node, ast.Name)}
    named = {field.name for kind in filled for field in fields(kind)}
    assert {parameter.arg for parameter in function.args.args} - named - read == {"debug"}


def test_flags_that_are_set_replace_defaults_even_with_zero(monkeypatch, tmp_path):
    served = []
    monkeypatch.delenv("FLEETWING_API_KEY", raising=False)
    monkeypatch.setattr(app, "serve", lambda service: served.append(service.settings) or True)
    assert main(["serve"]) == 0
    assert main(["serve", "--port", "0", "--management", "--adapter-dir", str(tmp_path)]) == 0
    assert served == [ServerSettings(), ServerSettings(port=0, management=True, adapter_dir=tmp_path)]
