from collections import Counter

import pytest

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.server_cache import ServerCache
from scheduler_svc.core.messages import CacheNews

BLOCKS = 8
LATER_S = tuning.CACHE_NEWS_DELAY_S


def news(stored=(), removed=(), cleared=False, incomplete=False):
    return CacheNews(cleared=cleared, removed=removed, stored=stored, incomplete=incomplete)


@pytest.fixture
def index():
    return Counter()


@pytest.fixture
def cache(index):
    return ServerCache(BLOCKS, index.update, index.subtract)


def run(cache, hashes, now_s=0.0):
    cache.note_sent(hashes, now_s)
    cache.note_ended(hashes, now_s)


def test_with_no_news_a_server_has_the_latest_prompts_that_fit(cache):
    for hashes in ([1, 2, 3], [4, 5, 6], [7, 8, 9]):
        run(cache, hashes)
    assert [cache.cached(each, True) for each in ([1, 2, 3], [4, 5, 6, 0], [0])] == [2, 3, 0]


def test_news_overrules_the_guess_once_it_is_due_but_not_for_a_passthrough(cache):
    cache.read(news(cleared=True), 0)
    run(cache, [1, 2, 3])
    cache.read(news(stored=[1]), 0)
    assert cache.cached([1, 2, 3], True) == 3
    cache.read(news(), LATER_S)
    assert (cache.cached([1, 2, 3], True), cache.cached([1, 2, 3], False)) == (1, 3)
    cache.read(news(incomplete=True), LATER_S)
    assert cache.cached([1, 2, 3], True) == 3


def test_after_more_news_than_it_may_keep_it_guesses_until_the_next_clearing(cache, index):
    run(cache, [1, 2])
    cache.read(news(stored=range(100, 101 + tuning.HASHES_A_BLOCK * BLOCKS)), 0)
    cache.read(news(stored=[3]), 0)
    assert cache.cached([1, 2], True) == 2 and index.total() == 3
    cache.read(news(cleared=True), 0)
    assert cache.cached([1, 2], True) == 0


def test_a_prefix_is_common_from_its_third_branch_on(cache):
    run(cache, [1, 2, 3])
    assert cache.common([1, 2, 4]) == 0
    run(cache, [1, 2, 4])
    assert (cache.common([1, 2, 4, 6]), cache.common([1, 2, 5]), cache.common([1, 7])) == (0, 2, 0)
    run(cache, [1, 2, 5])
    assert cache.common([1, 2, 4, 6]) == 2


def test_a_server_that_has_left_is_out_of_the_index(cache, index):
    cache.read(news(stored=[1, 9]), 0)
    run(cache, [1, 2])
    cache.clear()
    assert not any(index.values())
