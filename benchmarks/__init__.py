"""The benchmarks behind docs/performance.md. From the root, `python -m benchmarks` lists them."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))  # for `support`, which has network namespaces and tiny models
