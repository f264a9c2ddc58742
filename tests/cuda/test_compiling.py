"""Every kernel compiles for an Orin, an H100, a Thor and an RTX 50, as models of real shapes launch it."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import fleetwing

# The most shared memory for one program, from the CUDA programming guide's table of compute capabilities.
# 8.7 has 163 KiB, but 8.6 and 8.9 run the same code in less. So does a DGX Spark's 12.1 that of 12.0.
SHARED_BYTES = {87: 99 << 10, 90: 227 << 10, 110: 227 << 10, 120: 99 << 10}
TENSOR_MEMORY_COLUMNS = 512  # on 11.0
# The compilers spend much of their time in taking and giving back memory.
MALLOC = ("tcache_count=4096", f"trim_threshold={1 << 30}", f"top_pad={64 << 20}", "hugetlb=1")


def test_every_kernel_compiles_and_fits(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_DISABLE_LINE_INFO": "1"}
    environment["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{each}" for each in MALLOC)
    script = Path(__file__).with_name("compiling.py")
    output = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    compiled = [json.loads(line) for line in output.stdout.splitlines()]

    sources = (Path(fleetwing.__file__).parent / "backends/cuda/kernels").glob("*.py")
    functions = [text for source in sources for text in source.read_text().split("\ndef ")[1:]]
    placed = (text for text in functions if re.search(r"program_id|row_tile\(|_places\(", text))
    kernels = {text.partition("(")[0] for text in placed if not text.startswith(("_", "row_tile"))}
    for gpu in SHARED_BYTES:
        own = [each for each in compiled if each["gpu"] == gpu]
        assert {each["kernel"] for each in own} == kernels
        assert any(each["warp_groups"] for each in own) == own[0]["has_warp_groups"], gpu
    for each in compiled:
        assert (
            each["shared"] <= SHARED_BYTES[each["gpu"]] and each["tensor_memory"] <= TENSOR_MEMORY_COLUMNS
        ), each
        assert each["stack"] <= 1024, each  # Registers that spill would be slow.
        assert not each["too_shallow"], each
        if each["kernel"] == "scan":  # Its state stays in registers, while the next rows are on their way.
            assert not each["stack"] and each["pipelined"], each
        if each["kernel"] in ("linear", "grouped", "attend", "shrink", "expand"):
            assert each["tensor_cores"] and each["pipelined"], each

    # A row gets the same bits in every tile only if all add its terms in one order.
    orders = defaultdict(set)
    for each in compiled:
        kernel = "linear" if each["kernel"] == "grouped" else each["kernel"]  # They share their products.
        orders[each["gpu"], kernel, each.get("FORMAT"), each.get("BITS")].add(each["terms"])
    assert not {kind: terms for kind, terms in orders.items() if len(terms) > 1}
