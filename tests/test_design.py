"""Rules of the design that can be counted in the source. Those of the scheduler are in tests/engine."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

import fleetwing

PACKAGE = Path(fleetwing.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
MOST_LINES = 500


def files_with(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


@pytest.fixture(scope="module")
def classes():
    """Each file's classes, without those inside a function or a class."""
    nodes = ((name, node) for name in files_with(r"\nclass ") for node in ast.parse(SOURCES[name]).body)
    return [(name, node) for name, node in nodes if isinstance(node, ast.ClassDef)]


def test_a_class_name_means_one_thing(classes):
    places = defaultdict(list)
    for name, node in classes:
        places[node.name].append(name)
    assert {name: files for name, files in places.items() if len(files) > 1} == {}


def test_each_public_class_has_a_docstring(classes):
    public = ((name, node) for name, node in classes if not node.name.startswith("_"))
    assert [(name, node.name) for name, node in public if not ast.get_docstring(node)] == []


def test_no_file_is_long():
    assert [name for name, text in SOURCES.items() if text.count("\n") > MOST_LINES] == []


def test_a_back_end_has_no_members_that_its_interface_hides():
    assert files_with(r"(get|has)attr\([\w.]*(runner|store|device), \"") == set()


@pytest.mark.parametrize(
    ("pattern", "files"),
    [
        # The cache renames a folder only to delete it.
        (r"os\.replace\(|\.rename\(|\.replace\([\w.]*path\)", {"system.py", "sources/cache.py"}),
        (r"detect_encoding\(", {"unicode.py"}),
        (r"__metadata__", {"sources/safetensors.py"}),
        (r"st_ctime_ns", {"sources/digest.py"}),
    ],
    ids=["write then rename", "guess an encoding", "parse a safetensors header", "tell that a file changed"],
)
def test_a_job_is_done_in_one_place(pattern, files):
    assert files_with(pattern) == files


def test_few_files_know_the_source_of_an_encoder_decoder():
    assert 0 < len(files_with("source_length")) < 10
