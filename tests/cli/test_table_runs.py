"""`fleetwing run TABLE`. `tests/tables` has the formats, and all that `llm.map` shares."""

import json
import re
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from support.random_vision_models import random_image, save_random_smolvlm
from support.tables import load_csv, save, save_csv

from fleetwing.batch.tables.journal import TableJournal
from fleetwing.batch.tables.plan import PromptTotals
from fleetwing.cli.table_report import print_estimate

LABEL = ("--prompt", "Review: {text}", "--choices", "good,bad")
OUTPUT, JOURNAL = Path("out.csv"), Path("out.csv.journal")


@pytest.fixture
def label(fleetwing, tiny_folder):
    return lambda *flags: fleetwing("run", "in.csv", "-o", OUTPUT, "-m", tiny_folder, *LABEL, *flags)


def save_reviews(count):
    rows = [["id", "text"], *([f"{index:04}", f"Review number {index}"] for index in range(count))]
    save_csv("in.csv", rows)
    return rows


def test_resuming_an_edited_table_computes_only_what_changed(label):
    rows = save_reviews(1000)
    assert label().code == 0
    for index in (1, 500, 1000):
        rows[index][1] += ", edited"
    rows[7][0] = "in no prompt"
    rows.insert(250, ["new", "A new one"])
    save_csv("in.csv", rows)
    assert "1,001 rows" in (out := label("--resume", "--profile", "p.json").out)
    assert "4 computed, 997 kept from before" in out
    assert json.loads(Path("p.json").read_text())["prefill"]["total_runs"] == 4
    resumed = OUTPUT.read_bytes()
    assert "kept" not in label().out and OUTPUT.read_bytes() == resumed
    assert [[row["id"], row["text"]] for row in load_csv(OUTPUT)] == rows[1:]


def test_a_killed_run_resumes_to_the_same_bytes(label, tiny_folder):
    save_reviews(600)
    command = [sys.executable, "-m", "fleetwing", "run", "in.csv", "-o", OUTPUT, "-m", tiny_folder, *LABEL]
    with subprocess.Popen([*command, "--max-batch-size", "1"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (JOURNAL.exists() and JOURNAL.stat().st_size > 4000):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not OUTPUT.exists()
    assert "pass --resume to keep that work" in label().error
    assert "was written with --quantization int8" in label("--resume", "--quantization", "int4").error
    assert label("--resume", "--limit", 3).code == 0 and "of an unfinished run" in label().error
    assert "kept from before" in label("--resume").out
    resumed = OUTPUT.read_bytes()
    assert label("--restart").code == 0 and OUTPUT.read_bytes() == resumed


def test_a_stop_just_after_the_output_is_written(label, monkeypatch):
    def interrupt(journal):
        raise KeyboardInterrupt

    save_reviews(3)
    with monkeypatch.context() as patch:
        patch.setattr(TableJournal, "finish", interrupt)
        assert label().code == 130
    assert "3 kept from before" in label("--resume").out


def test_resuming_under_another_prompt_destroys_no_answer(label):
    save_reviews(3)
    label()
    assert "kept" not in label("--resume", "--system", "Be kind").out
    assert "3 kept from before" in label("--resume").out


def test_an_output_that_was_edited_is_not_replaced(label):
    save_reviews(3)
    label()
    OUTPUT.write_text(edited := OUTPUT.read_text() + "9,mine,good,1,\n")
    for flags in ([], ["--resume"], ["--restart"]):
        assert "it has been edited" in label(*flags).error
    assert OUTPUT.read_text() == edited
    assert "3 kept from before" in label("--resume", "--overwrite").out


def test_a_trial_estimates_the_job_and_never_replaces_a_whole_one(label):
    save_reviews(50)
    for _ in range(2):
        out = label("--limit", 5, "--show").out
    assert len(load_csv(OUTPUT)) == 5 and re.search(r"All 50 rows would take about \d+ s\.", out)
    assert re.search(r"--- line 6\nlabel: (good|bad)\nprobability: 0\.\d+\n", out)
    assert "45 computed, 5 kept from before" in label("--resume").out
    assert "has every row" in label("--limit", 5).error and len(load_csv(OUTPUT)) == 50


def test_an_estimate_allows_for_longer_cells(capsys):
    stages = [{"stage_id": name, "total_gpu_time_ms": 1} for name in ("llm_prefill", "llm_generation")]
    profile = {"stages": stages, "generation": {}}
    print_estimate(9000, 6.0, profile, PromptTotals(10, 760), PromptTotals(1000, 276_000), 64, sys.stdout)
    assert capsys.readouterr().out == "All 9,000 rows would take about 20 min, or less as batches fill.\n"


def test_rows_that_fail_or_are_empty(label):
    save_csv("in.csv", [["id", "text"], [1, "Fine"], [2, "word " * 9000], [3, "Fine"], ["Total", ""]])
    ran = label()
    assert ran.error.startswith("error: line 3: ") and re.search("warning: .* are empty: line 5", ran.err)
    assert "Answered 2 of 4 rows" in ran.out and "1 failed, 1 skipped as empty" in ran.out
    assert [bool(row["error"]) for row in load_csv(OUTPUT)] == [False, True, False, True]
    assert "--max-model-len" in load_csv(OUTPUT)[1]["error"]


@pytest.mark.parametrize("suffix", ["tsv", "xlsx", "parquet", "jsonl"])
def test_typed_columns_in_each_format(fleetwing, tiny_folder, suffix):
    save_reviews(2)
    properties = {"stars": {"type": "integer", "const": -3}, "ok": {"const": True}, "text": {"const": "=A1"}}
    save(
        "schema.json",
        json.dumps({"type": "object", "properties": properties, "required": [*properties]}).encode("utf-16"),
    )
    save("prompt.txt", "Rate {text}\r\n".encode("utf-8-sig"))
    flags = ("--prompt-file", "prompt.txt", "--schema", "schema.json", "-m", tiny_folder, "--max-tokens", 200)
    assert fleetwing("run", "in.csv", "-o", f"out.{suffix}", *flags).code == 0
    frame = {
        "tsv": lambda name: pd.read_csv(name, sep="\t", dtype={"id": str}),
        "xlsx": lambda name: pd.read_excel(name, engine="openpyxl", dtype={"id": object}),
        "parquet": pd.read_parquet,
        "jsonl": lambda name: pd.read_json(name, lines=True, dtype=False),
    }[suffix](f"out.{suffix}")
    assert list(frame) == ["id", "text", "stars", "ok", "text_2", "error"]
    assert frame.iloc[1].tolist()[:5] == [
        "0001",
        "Review number 1",
        -3,
        True,
        "'" * (suffix == "tsv") + "=A1",
    ]


def test_a_folder_of_images_with_its_output_inside(fleetwing, tmp_path):
    Path("photos").mkdir()
    for seed, name in enumerate(("a.png", "b.jpg")):
        random_image(40, 40, seed).save(f"photos/{name}")
    Path("photos/b.jpg").chmod(0o600)
    model = save_random_smolvlm(tmp_path / "model")
    command = (
        "run",
        "photos",
        "-o",
        "photos/out.csv",
        "-m",
        model,
        "--prompt",
        "Describe it",
        "--max-tokens",
        2,
    )
    assert fleetwing(*command).code == 0
    Path("photos/a.png").rename("photos/c.png")
    assert "2 kept from before" in fleetwing(*command, "--resume").out
    random_image(40, 40, 5).save("photos/c.png")
    assert "1 computed" in fleetwing(*command, "--resume").out
    assert [row["file"] for row in load_csv("photos/out.csv")] == ["b.jpg", "c.png"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("photos").glob("out.csv*")} == {0o600}


def test_an_adapter(label, adapter_dir):
    save_reviews(1)
    label()
    plain = load_csv(OUTPUT)
    assert "kept" not in label("--resume", "--adapter", adapter_dir / "poet").out
    assert load_csv(OUTPUT) != plain


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "{body}"], "in.csv has no column 'body'; its columns are 'id', 'text'"),
        (["--system", "{body}"], "no column 'body'"),
        (["--image", "photo"], "no column 'photo'"),
        (["--prompt", "Summarize"], "--prompt names no column"),
        (["--system", "in.csv"], "use --system-file"),
        (["--prompt-file", "in.csv"], "pass only one"),
        (["--schema", "{}"], "pass only one"),
        (["--choices", "good bad"], "needs two or more"),
        (["--sheet", "May"], "in.csv is none"),
        (["--temperature", -1], "--temperature must be"),
        (["--truncate"], "are for embedding"),
        (["-o", "in.csv", "--overwrite"], "it is also the input"),
        (["-o", "out.txt"], "a table's name ends in .csv"),
        (["-o", "mine.csv"], "no journal beside it"),
        (["--system-file", "mine.csv", "--profile", "mine.csv", "--overwrite"], "it is also the input"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_mistakes_are_found_before_the_model_loads(label, no_model, flags, message):
    save_reviews(2)
    save("mine.csv", "Mine")
    assert message in label(*flags).error
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "mine.csv"]


def test_a_request_file_is_known_by_its_content_whatever_its_name(fleetwing, write_requests, tiny_folder):
    write_requests("Hello")
    Path("in.json").rename("in.csv")
    assert fleetwing("run", "in.csv", "-o", "out.json", "-m", tiny_folder).code == 0


def test_tables_and_request_files_are_not_mixed_up(fleetwing, run, write_requests, no_model):
    save_reviews(1)
    assert "add a prompt that names its columns" in fleetwing("run", "in.csv", "-o", OUTPUT).error
    write_requests("Hello")
    for flags in (["--limit", 1], ["--no-thinking"], ["--truncate"], ["--seed", 0]):
        assert "is for a table, and needs --prompt" in run(*flags).error


def test_a_prompt_with_no_column_is_told_the_columns(label, no_model):
    Path("in.csv").write_text("Feedback,\n,\nName,Comment \nAl,Good\n")
    assert label("--prompt", "Good or bad?").error.endswith("single braces: {Name}, {Comment}")
    book = openpyxl.Workbook()
    book.active.append(["Date", "Text"])
    book.create_sheet("Notes").append(["Exported today"])
    book.save("in.csv")  # A table is known by its content.
    assert label("--prompt", "Good or bad?").error.endswith("single braces: {Date}, {Text}")


def test_a_csv_file_in_a_windows_code_page_is_told_excels_word(label, no_model):
    Path("in.csv").write_text("id;text\n1;Très bon\n", encoding="cp1252")
    assert "line 2, column 5" in (error := label().error) and "'CSV UTF-8'" in error


@pytest.mark.parametrize("source", ["notes/in.csv", "notes"])
def test_a_descriptor_that_leads_to_the_input_is_refused(fleetwing, tiny_folder, source):
    Path("notes").mkdir()
    (table := Path("notes/in.csv")).write_text("id,text\n1,Good\n")

    def run_into(path):
        with path.open("a") as file:
            return fleetwing("run", source, "-o", f"/dev/fd/{file.fileno()}", "-m", tiny_folder, *LABEL)

    assert "it is also the input" in run_into(table).error
    assert table.read_text() == "id,text\n1,Good\n"
    assert run_into(Path("notes/new.csv")).code == 0 and len(load_csv("notes/new.csv")) == 1
