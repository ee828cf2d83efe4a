"""How spans are shared among replicas."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scorer.work import Span
from scorer.worker.routing import Router

pytestmark = pytest.mark.quick


def question(number, preamble=0, context=40, choices=4, length=20):
    ids = [0] * preamble + [number + 1] * context
    return [Span.of(ids + [choice] * length, len(ids)) for choice in range(choices)]


def questions(count, **shape):
    return [span for number in range(count) for span in question(number, **shape)]


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), max_size=30), st.integers(1, 5)
)
def test_every_span_goes_to_one_replica_of_those_named(paths, replicas):
    spans = [Span.of([step for step in path for _ in range(100)], 1) for path in paths]
    shares = Router(replicas + 1).share(spans, range(1, replicas + 1))
    assert 0 not in shares
    assert sorted(n for share in shares.values() for n in share.indices) == [*range(len(spans))]


@pytest.mark.parametrize("preamble", [0, 400])
@pytest.mark.parametrize("replicas", [2, 8])
def test_the_work_is_even_and_a_questions_choices_stay_together(preamble, replicas):
    shares = Router(replicas).share(questions(256, preamble=preamble), range(replicas)).values()
    assert sum(len({n // 4 for n in share.indices}) for share in shares) == 256
    assert max(share.tokens for share in shares) < 1.25 * (preamble + 256 * 120 / replicas)


def test_a_long_context_is_not_decoded_twice_for_a_little_gain():
    assert len(Router(2).share(question(0, context=2000, choices=8, length=50), range(2))) == 1


def test_a_later_request_follows_its_prefix_unless_much_work_waits_there():
    router, (first, second, third, _) = Router(3), question(0, context=500)
    router.waiting[0] = 1
    (home,) = router.share([first], range(3))
    router.waiting[home] = 600
    assert [*router.share([second], range(3))] == [home] != [*router.share(question(1), range(3))]
    router.waiting[home] = 6000
    assert home not in router.share([third], range(3))
