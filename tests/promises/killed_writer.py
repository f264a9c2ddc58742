"""A process that fills a disk tier, and is killed half way through writing a block's file.

Arguments: the model's folder, then LLM's keywords and the prompt as JSON.
"""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

from fleetwing import LLM, SamplingParams

WHOLE_FILES = 2


def die_before_publishing(event, arguments, count=itertools.count()):  # noqa: B008 - shared on purpose
    if event == "os.rename" and str(arguments[1]).endswith(".kv") and next(count) == WHOLE_FILES:
        # A write cannot be interrupted on cue, so the file is cut to what an interrupted one leaves.
        os.truncate(arguments[0], Path(arguments[0]).stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sys.addaudithook(die_before_publishing)
    with LLM(sys.argv[1], **json.loads(sys.argv[2])) as llm:
        llm.generate(json.loads(sys.argv[3]), SamplingParams(max_tokens=1))
