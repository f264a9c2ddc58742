"""What the edge does in `test_edge_cloud_on_ray`, in a process of its own in a node's network namespace."""

import os
import signal
import tempfile
from pathlib import Path

import ray
from cluster.local_replicas import wait_until

from fleetwing import LLM, SamplingParams

CHATS = [[{"role": "user", "content": text}] for text in ("Tell me a story.", "Count to ten, twice.")]
PARAMS = SamplingParams(max_tokens=24, temperature=0.8, seed=3, logprobs=1, ignore_eos=True)


def _said(result):
    return [result.error, *([output.token_ids, output.logprobs] for output in result.outputs)]


def _whereabouts(_):
    return os.getpid(), str(Path("/proc/self/ns/net").readlink())


def _printed_on_sigterm():
    with tempfile.TemporaryFile("w+") as caught:
        kept = os.dup(2)
        os.dup2(caught.fileno(), 2)
        signal.raise_signal(signal.SIGTERM)
        os.dup2(kept, 2)
        caught.seek(0)
        return caught.read()


def survive_the_cloud(folder, address):
    signal.signal(signal.SIGTERM, lambda *_: None)
    with LLM(folder, threads=1, max_model_len=256) as llm:
        seen = {"expected": [_said(result) for result in llm.chat(CHATS, PARAMS)]}
    with LLM(
        folder, threads=1, max_model_len=256, edge_last_layers=2, cloud_threads=1, ray_address=address
    ) as llm:
        seen["on_sigterm"] = _printed_on_sigterm()
        connection = llm._runtime.engine.runner.cloud
        actor = connection._transport._actor
        pid, seen["network"] = ray.get(actor.__ray_call__.remote(_whereabouts))
        seen["split"] = [_said(result) for result in llm.chat(CHATS, PARAMS)]

        receive, answers = connection._transport.receive, iter(range(1000))

        def receive_or_kill(*arguments):
            if next(answers) == 8:
                os.kill(pid, signal.SIGKILL)
            return receive(*arguments)

        connection._transport.receive = receive_or_kill
        deltas = list(llm.stream(CHATS[0], PARAMS))
        seen["streamed"] = [token for delta in deltas for token in delta.token_ids]
        seen["resumed"] = _said(deltas[-1].result)
        seen["restarted"] = ray.get(actor.__ray_call__.remote(_whereabouts))[0] != pid

        ray.kill(actor, no_restart=False)  # While no request is open, both its death and its return show.
        wait_until(llm._runtime.outage)
        wait_until(lambda: not llm._runtime.outage())

        connection._timeout = 0.5
        ray.kill(actor)
        seen["error"] = llm.chat(CHATS[:1], PARAMS)[0].error
        seen["held"] = llm.cache_stats().held_blocks
    return seen | {"connected": ray.is_initialized()}
