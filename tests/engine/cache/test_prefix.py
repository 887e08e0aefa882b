import pytest

from cpuinfer.engine import engine as engine_module
from cpuinfer.engine.cache.prefix import page_key, root_key
from tests.support.ledger import TEXT, Ledger, Sketch, add, cached, drain, make


def test_the_prefix_cache_is_shared_only_under_an_equal_salt():
    engine, _ = make()
    salts = [None, None, "", "a", "a", "\ud800", None]
    assert [cached(engine, TEXT[:40], salt) for salt in salts] == [0, 32, 0, 0, 32, 0, 32]
    assert (engine.stats().prefix_cache_queries, engine.stats().prefix_cache_hits) == (280, 96)


def test_equal_pages_behind_different_prefixes_are_not_confused():
    engine, _ = make()
    cached(engine, [1] * 16 + [3] * 17)
    cached(engine, [2] * 17)
    assert cached(engine, [2] * 16 + [3] * 17) == 16
    assert page_key(root_key(None), [1, 256]) != page_key(root_key(None), [256, 1])


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    engine, _ = make(Ledger(pages=6))
    first, second = [1] * 33, [2] * 33
    for prompt in (first, second, first, [3] * 33):
        cached(engine, prompt)
    assert cached(engine, first) == 32
    assert cached(engine, second) == 16


def test_with_prefix_caching_off_nothing_is_reused():
    engine, _ = make(enable_prefix_caching=False)
    add(engine, TEXT[:40], n=2)
    drain(engine)
    assert cached(engine, TEXT[:40]) == 0


def test_equal_prompts_that_arrive_together_are_computed_once():
    engine, ledger = make()
    for _ in range(4):
        add(engine, TEXT[:65], max_tokens=1)
    drain(engine)
    assert ledger.computed == 65 + 3


@pytest.mark.parametrize(("explicit", "touched"), [(False, 11), (True, 41)])
def test_the_cache_fills_a_huge_pool_only_if_its_size_was_given(monkeypatch, explicit, touched):
    monkeypatch.setattr(engine_module, "IDLE_CACHE_TOKENS", 8 * 16)
    monkeypatch.setattr(engine_module, "IDLE_CACHE_SHARE", 0)
    engine, _ = make(Ledger(pages=10**12), kv_cache_tokens=16 * 10**12 if explicit else None)
    for salt in range(20):
        cached(engine, TEXT[:33], str(salt))
    assert touched - 2 <= engine.scheduler.cache.pools[0].touched <= touched
    assert cached(engine, TEXT[:33], "19") == 32


@pytest.mark.parametrize(("pool_tokens", "conversations"), [(140_000, 16), (1_100_000, 32)])
def test_long_conversations_that_take_turns_stay_cached(pool_tokens, conversations):
    engine, _ = make(Sketch(pool_tokens // 16, context_length=8192))
    for hits in (0, 7984):
        assert {cached(engine, TEXT * 8, str(i)) for i in range(conversations)} == {hits}
