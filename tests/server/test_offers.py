"""What the operator offers: the command line, the config file, the names, and the shares of the memory."""

import codecs
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.chat_models import save_chat_model
from support.stores import private_home, put_ollama, tiny_gguf

from fleetwing.cli.main import main
from fleetwing.config import EngineConfig
from fleetwing.errors import ModelError, RequestError
from fleetwing.server import app
from fleetwing.server.budget import Demand, MemoryBudget
from fleetwing.server.models import Abilities, Catalog, ModelOffer

FILE = """version = 1

[server]
port = 9000
api_key = "sesame"
memory = "2GiB"
idle_seconds = inf

[engine]
kv_cache_dir = "kv"
max_batch_size = 8
quantization = "int8"

[models.chat]
model = "./chat"
aliases = ["gpt-4o"]
keep_loaded = true
quantization = "int4"
adapters = { sql = "adapters/sql" }
chat_template = "café.jinja"

[models."owner/embedder"]
"""


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Gives the service that `serve` would run with these arguments and this file, or else its error."""

    def command(*arguments, file=None):
        services = []
        monkeypatch.setattr(app, "serve", lambda service: services.append(service) or True)
        if file is not None:
            (tmp_path / "f.toml").write_bytes(file if isinstance(file, bytes) else file.encode())
            arguments += ("--config", str(tmp_path / "f.toml"))
        return capsys.readouterr().err if main(["serve", *map(str, arguments)]) else services[0]

    return command


@pytest.mark.parametrize(
    "data", [FILE.encode(), codecs.BOM_UTF8 + FILE.encode(), FILE.encode("utf-16")], ids=len
)
def test_a_file_gives_settings_with_paths_beside_it(command, tmp_path, data):
    (tmp_path / "café.jinja").touch()
    service = command(file=data)
    chat, embedder = (model.offer for model in service.catalog.models)
    assert (service.settings.port, service.settings.api_keys) == (9000, ["sesame"])
    assert (Path(chat.location), chat.aliases, chat.keep_loaded) == (tmp_path / "chat", ["gpt-4o"], True)
    shared = {"memory": 2 << 30, "kv_cache_dir": tmp_path / "kv", "max_batch_size": 8}
    own = {"adapters": {"sql": tmp_path / "adapters/sql"}, "chat_template": str(tmp_path / "café.jinja")}
    assert chat.config == EngineConfig(quantization="int4", **shared, **own)
    assert (embedder.location, embedder.config) == (
        "owner/embedder",
        EngineConfig(quantization="int8", **shared),
    )


def test_flags_go_over_the_file_even_with_their_default_values(command):
    flags = "--port", 8000, "--quantization", "auto", "--memory", "1GiB", "--api-key", "other"
    service = command("first", "-m", "owner/embedder", *flags, file=FILE)
    assert (service.settings.port, service.settings.api_keys) == (8000, ["other"])
    assert service.catalog.names == ["first", "owner/embedder", "chat", "sql"]
    configs = [model.config for model in service.catalog.models]
    assert {(each.quantization, each.memory, each.max_batch_size) for each in configs} == {
        ("auto", 1 << 30, 8)
    }


def test_an_empty_list_of_keys_leaves_the_environments_key(command, monkeypatch):
    monkeypatch.setenv("FLEETWING_API_KEY", "open sesame")
    assert command(file="[server]\napi_key = []").settings.api_keys == ["open sesame"]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("version = 2", "f.toml has version 2"),
        ("# nothing", "f.toml has no settings"),
        ("version =\xa01", "no-break spaces"),
        ("[server\n", "f.toml is not valid TOML"),
        ('[models.a]\nmodel = "C:\\Users\\me"', "'single quotes'"),
        (b"\xe9 = 1", "line 1, column 1: not valid UTF-8"),
        ("port = 1", "f.toml, at the top: 'port' belongs in [server]"),
        ("[model.a]", "[models.NAME]"),
        ("[[models]]", "[models.NAME]"),
        ("[server]\nport = '80'", "f.toml, [server]: 'port' must be an integer"),
        ("[[server]]\napi_key = 'sesame'", "[server] must be one table, whose heading has single brackets\n"),
        ("[server]\nmax-queue = 1", "Did you mean 'max_queue'?"),
        ("[server]\nallow_host = 'a:80'", "f.toml, [server]: --allow-host takes a name"),
        ("[engine]\nkv_disk_size = '1GiB'", "f.toml, [engine]: --kv-disk-size needs --kv-cache-dir"),
        ("[models.a]\nthreads = 2", "f.toml, [models.\"a\"]: 'threads' belongs in [server]"),
        ("[models.a]\nkeep_loaded = 'yes'", "'keep_loaded' must be true or false, not 'yes'"),
        ("[models.a]\nspeculation = 'draft'", 'f.toml, [models."a"]: speculation is'),
        ("[models.qwen2.5]", "Put a name that has a dot in quotes"),
        ("[models.a]\n[models.b]\naliases = 'a'", "Two models are named 'a'"),
    ],
)
def test_a_fault_in_the_file_is_named(command, file, message):
    assert message in command(file=file)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a b --replicas 2", "Replicas serve one model"),
        ("a b --edge-first-layers 1", "An edge/cloud split serves one model"),
        ("a --replicas 2 --idle-seconds 5", "leave --idle-seconds out"),
        ("a b --served-name c", "--served-name names a lone model"),
        ("a --idle-seconds 0", "--idle-seconds must be above 0"),
        ("a -m a", "Two models are named 'a'"),
        ("--config nowhere.toml", "Cannot read nowhere.toml"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(command, arguments, message):
    assert message in command(*arguments.split())


def test_all_models_offers_the_local_ones_that_run_and_asks_no_hub(command, tmp_path, monkeypatch, caplog):
    hub = private_home(tmp_path / "home", monkeypatch) / "hub"
    monkeypatch.setattr("fleetwing.sources.hub.Repository", lambda *_: pytest.fail("It asked the hub"))
    for name, config in {"good": {}, "odd": {"model_type": "odd"}, "cut": {}}.items():
        storage = hub / f"models--owner--{name}"
        folder = save_chat_model(storage / "snapshots" / ("0" * 40), **config)
        (storage / "refs").mkdir()
        (storage / "refs/main").write_text("0" * 40)
    (folder / "model.safetensors").write_text("cut short")
    given = shutil.copytree(hub / "models--owner--good/snapshots" / ("0" * 40), tmp_path / "good")
    service = command(given, "--all-models")
    assert service.catalog.names == [str(given), "owner/good"]
    service.start()
    names = {model.name: model.aliases for model in service.catalog.models if not model.runtime}
    assert names == {str(given): ["good"], "owner/good": ["owner-good"]}
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []

    # Nor does a load ask it, for a small file that was never fetched or for a large one that has gone.
    loader, model = service.loader, service.catalog.models[1]
    tokenizer = hub / "models--owner--good/snapshots" / ("0" * 40) / "tokenizer.json"
    load = partial(loader.load, model)
    for job in (load, partial(loader.unload, model), tokenizer.unlink, load, None):
        loader.submit(job)
    with closing(service), pytest.raises(ModelError, match="Files of owner/good are missing"):
        loader.work()
    assert "The cached owner/good has no" in caplog.text


def test_all_models_offers_each_of_ollamas_names_for_one_file(command, tmp_path, monkeypatch):
    home = private_home(tmp_path / "home", monkeypatch)
    weights = tiny_gguf(tmp_path / "tiny.gguf")
    put_ollama(home / ".ollama/models", "pirate/latest", model=weights, system="Talk like a pirate.")
    for name in ("tiny/latest", "copy/latest", "tiny/1b"):
        put_ollama(home / ".ollama/models", name, model=weights)
    with closing(command("tiny", "--all-models")) as service:
        service.start()
        assert sorted(service.catalog.names) == ["copy:latest", "pirate:latest", "tiny", "tiny:1b"]


@pytest.mark.parametrize(
    ("names", "short"),
    [
        (["owner/Name:Q4_K_M", "/models/b/", "plain", "c.gguf"], ["Name:Q4_K_M", "b", None, "c"]),
        (["one/chat", "two/chat", "C:\\m\\x.gguf"], ["one-chat", "two-chat", "x"]),
        (["llama3.2:latest", "llama3.2:1b"], ["llama3.2", None]),
        (["chat", "one/chat", "./chat", "./"], [None, "one-chat", "chat-2", "model-2"]),
    ],
)
def test_each_model_has_a_name_of_its_own_with_no_slash(names, short):
    catalog = Catalog([ModelOffer(name, name, EngineConfig()) for name in names])
    assert [model.aliases for model in catalog.models] == [[name] if name else [] for name in short]
    assert [catalog.find(alias or name)[0].name for name, alias in zip(names, short, strict=True)] == names


def test_a_request_with_no_model_goes_to_the_first_that_can_do_its_task():
    catalog = Catalog([ModelOffer(name, name, EngineConfig()) for name in "abc"])
    for model, task in zip(catalog.models, ("embed", "generate", "generate"), strict=True):
        model.abilities = Abilities(frozenset([task]), False, 512)
    assert [catalog.find(None, task)[0].name for task in ("generate", "embed")] == ["b", "a"]
    with pytest.raises(RequestError, match="No model here can rerank"):
        catalog.find(None, "rerank")
    with pytest.raises(RequestError, match="is an embedding model"):
        catalog.find("a", "generate")


def shares(room, stays=(), **sizes):
    """A name's first letter tells the model's task, and each could use ten times its size."""
    tasks = {"g": "generate", "e": "embed", "r": "rerank"}
    demands = {
        name: Demand("gpu", tasks[name[0]], size, 10 * size, name in stays) for name, size in sizes.items()
    }
    budget, settled = MemoryBudget(room, SimpleNamespace(free=lambda: 1 << 40)), {}
    for name in sorted(sizes, key=lambda name: name not in stays):
        settled[name] = budget.share(name, demands, settled)
    return settled


def test_shares_leave_room_for_the_models_that_are_used_together():
    assert shares(1000, g=700, e=100, r=100) == {"g": 800, "e": 100, "r": 100}
    assert shares(1000, g1=400, g2=400, g3=400) == {"g1": 500, "g2": 500, "g3": 500}
    assert shares(1000, g=700, e1=100, e2=100) == {"g": 800, "e1": 100, "e2": 100}
    assert shares(1500, g1=400, g2=400, g3=400) == {"g1": 500, "g2": 500, "g3": 500}
    assert shares(8000, g1=400, g2=40) == {"g1": 2400, "g2": 400}
    assert shares(1000, g=1200, e=100) == {"g": 1000, "e": 100}
    assert shares(1000, stays=["e"], g=950, e=100) == {"g": 900, "e": 100}
    assert shares(1000, stays=["g1"], g1=300, g2=800, e=100) == {"g1": 300, "g2": 700, "e": 100}
