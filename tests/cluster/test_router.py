"""Where requests go."""

import random
from collections import Counter

from cluster.local_replicas import start, wait_until

from fleetwing import SamplingParams
from fleetwing.cluster.placement import largest_share
from fleetwing.cluster.router import ReplicaInfo, Router, block_hashes
from fleetwing.engine.request import EngineRequest


def router_of(*roles):
    members = [
        ReplicaInfo(str(index), role, is_up=True, max_model_len=4096) for index, role in enumerate(roles)
    ]
    return Router(members, follows_prefixes=True), members


def place(router, prompt, **keywords):
    request = EngineRequest(prompt=prompt, max_tokens=100)
    return router.place(request, block_hashes(request), **keywords)


def test_a_prefix_draws_its_requests_until_its_replica_is_crowded():
    router, (first, second) = router_of("both", "both")
    shared = list(range(2000))
    second.cached.update(block_hashes(EngineRequest(prompt=shared, max_tokens=1)))
    loads = [place(router, [*shared, index]) for index in range(40)]
    assert [load.member for load in loads[:6]] == [second] * 5 + [first]
    assert abs(first.sequences - second.sequences) <= 20
    for load in loads:
        load.remove()
    assert not any(each.sequences or each.backlog or each.coming or each.decoding for each in (first, second))


def test_a_system_prompt_that_all_share_leaves_no_cache_unused():
    router, _ = router_of("both", "both")
    chosen = Counter()
    for chat in range(100):
        prompt = [*range(500), *[chat] * 150]
        load = place(router, prompt)
        load.member.cached.update(block_hashes(EngineRequest(prompt=prompt, max_tokens=1)))
        load.remove()
        chosen[load.member] += 1
    assert len(chosen) == 2 and min(chosen.values()) >= 40


def test_a_flexible_replica_takes_whichever_work_there_is_and_never_both():
    router, (prefill, decode, flexible) = router_of("prefill", "decode", "flexible")
    prompts = [place(router, [index] * 300) for index in range(4)]
    assert Counter(load.member for load in prompts) == {prefill: 2, flexible: 2}
    assert {place(router, [9] * 300, is_begun=True, pulls=True).member for _ in range(3)} == {decode}
    for load in prompts:
        load.remove()
    assert place(router, [8] * 300, is_begun=True, pulls=True).member is flexible
    assert {place(router, [index] * 300).member for index in range(4)} == {prefill}


def test_when_one_side_is_down_the_other_does_all():
    router, members = router_of("prefill", "decode")
    for down, up in (members, members[::-1]):
        down.is_up, up.is_up = False, True
        load = place(router, [1] * 50)
        assert load.member is up and not load.prefills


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
    for member in in_turn.driver.engine._members:  # By now blocks have been evicted too.
        tree = in_turn.engine(member.name)._cache.pools[0].tree
        wait_until(lambda member=member, tree=tree: member.cached == {each.hex() for each in tree.by_hash})


def test_replicas_get_equal_shares_that_fit_the_nodes():
    assert largest_share([8], 2) == 4
    assert largest_share([8, 8], 3) == 4
    assert largest_share([16, 2], 2) == 8
    assert largest_share([2], 3) == 0.666
    assert largest_share([0.0], 1) == largest_share([], 1) == 0
