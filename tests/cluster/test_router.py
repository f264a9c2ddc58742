"""Where requests go."""

import random
from collections import Counter

from cluster.local_replicas import start, wait_until

from fleetwing import SamplingParams
from fleetwing.cluster.placement import largest_share
from fleetwing.cluster.router import ReplicaInfo, Router, block_hashes
from fleetwing.engine.request import EngineRequest


def router_of(*roles):
    replicas = [
        ReplicaInfo(str(index), role, is_up=True, max_model_len=4096) for index, role in enumerate(roles)
    ]
    return Router(replicas, follows_prefixes=True), replicas


def assign(router, prompt, **keywords):
    request = EngineRequest(prompt=prompt, max_tokens=100)
    return router.assign(request, block_hashes(request), **keywords)


def test_a_prefix_draws_its_requests_until_its_replica_is_crowded():
    router, (first, second) = router_of("both", "both")
    shared = list(range(2000))
    second.cached.update(block_hashes(EngineRequest(prompt=shared, max_tokens=1)))
    assignments = [assign(router, [*shared, index]) for index in range(40)]
    assert [assignment.replica for assignment in assignments[:6]] == [second] * 5 + [first]
    assert abs(first.sequences - second.sequences) <= 20
    for assignment in assignments:
        assignment.release()
    assert not any(
        each.sequences or each.pending_tokens or each.pending or each.decodes for each in (first, second)
    )


def test_a_system_prompt_that_all_share_leaves_no_cache_unused():
    router, _ = router_of("both", "both")
    chosen = Counter()
    for chat in range(100):
        prompt = [*range(500), *[chat] * 150]
        assignment = assign(router, prompt)
        assignment.replica.cached.update(block_hashes(EngineRequest(prompt=prompt, max_tokens=1)))
        assignment.release()
        chosen[assignment.replica] += 1
    assert len(chosen) == 2 and min(chosen.values()) >= 40


def test_a_flexible_replica_takes_whichever_work_there_is_and_never_both():
    router, (prefill, decode, flexible) = router_of("prefill", "decode", "flexible")
    prompts = [assign(router, [index] * 300) for index in range(4)]
    assert Counter(assignment.replica for assignment in prompts) == {prefill: 2, flexible: 2}
    assert {assign(router, [9] * 300, is_prefilled=True, pulls=True).replica for _ in range(3)} == {decode}
    for assignment in prompts:
        assignment.release()
    assert assign(router, [8] * 300, is_prefilled=True, pulls=True).replica is flexible
    assert {assign(router, [index] * 300).replica for index in range(4)} == {prefill}


def test_when_one_side_is_down_the_other_does_all():
    router, replicas = router_of("prefill", "decode")
    for down, up in (replicas, replicas[::-1]):
        down.is_up, up.is_up = False, True
        assignment = assign(router, [1] * 50)
        assert assignment.replica is up and not assignment.is_prefill


def reused_over_chats(cluster):
    """Twelve chats of 160 to 250 tokens take turns at random. Each cache has room for eight of them."""
    rng = random.Random(0)
    chats = [[rng.randrange(100, 40000) for _ in range(160)] for _ in range(12)]
    params, reused = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True), 0
    for _ in range(5):
        rng.shuffle(chats)
        for batch in range(0, len(chats), 4):
            processors = [
                (chat, start(cluster.driver, chat.copy(), params)) for chat in chats[batch : batch + 4]
            ]
            for chat, processor in processors:
                result = processor.future.result(60)
                reused += result.num_cached_tokens
                chat += result.outputs[0].token_ids + [rng.randrange(100, 40000) for _ in range(12)]
    return reused


def test_following_prefixes_reuses_half_as_much_again_as_taking_turns(open_cluster):
    following, in_turn = (
        open_cluster({"replicas": 2, "router": router}, kv_cache_tokens=2048)
        for router in ("prefix", "round-robin")
    )
    assert reused_over_chats(following) >= 1.5 * reused_over_chats(in_turn) > 0
    for replica in in_turn.driver.engine.replicas:  # By now blocks have been evicted too.
        tree = in_turn.engine(replica.name)._cache.pools[0].tree
        wait_until(lambda replica=replica, tree=tree: replica.cached == {each.hex() for each in tree.by_hash})


def test_replicas_get_equal_shares_that_fit_the_nodes():
    assert largest_share([8], 2) == 4
    assert largest_share([8, 8], 3) == 4
    assert largest_share([16, 2], 2) == 8
    assert largest_share([2], 3) == 0.666
    assert largest_share([0.0], 1) == largest_share([], 1) == 0
