"""The estimate of KL divergence and the statistics on it, on made-up data with known answers."""

import numpy as np
import pytest
from scipy import special, stats

from scorer import ScorerError
from scorer.compare import statistics
from scorer.compare.measuring.divergence import SKETCH, SLOTS, divergence, match, read_row, sample
from scorer.compare.statistics import Blocks

pytestmark = pytest.mark.quick


def read(sketcher, given, logits):
    """One sketch for each row of logits."""
    rows, tokens = logits.astype(np.float32), np.zeros(len(logits), int)
    parts = (
        read_row(sketcher, tokens, given[:, None], index, rows[index], total)
        for index, total in enumerate(special.logsumexp(rows, axis=1).tolist())
    )
    return np.frombuffer(b"".join(parts), SKETCH)


def estimated(reference, candidate):
    ours = read(sample, np.random.default_rng(0).random(len(reference)), reference)
    return divergence(ours, read(match, ours, candidate))


def exact(reference, candidate):
    p, q = (special.log_softmax(rows.astype(float), axis=1) for rows in (reference, candidate))
    return np.sum(np.exp(p) * (p - q), axis=1)


def zipf(random, rows, width=8000):
    """Rows of logits that range from nearly flat to nearly certain, as a language model's do."""
    ranks = random.permuted(np.tile(np.arange(1, width + 1), (rows, 1)), axis=1)
    return (-random.uniform(0.8, 2.5, (rows, 1)) * np.log(ranks)).astype(np.float32)


@pytest.mark.parametrize("noise", [0.02, 1.0])
def test_the_estimate_is_near_the_exact_divergence(noise):
    random = np.random.default_rng(1)
    reference = zipf(random, 1000)
    scales = noise * random.lognormal(0, 0.4, (len(reference), 1))
    candidate = reference + (scales * random.standard_normal(reference.shape)).astype(np.float32)
    ours, truth = estimated(reference, candidate), exact(reference, candidate)
    assert ours.mean() == pytest.approx(truth.mean(), rel=0.005)
    assert np.percentile(ours, 99) == pytest.approx(np.percentile(truth, 99), rel=0.05)
    assert ours.min() >= 0


def test_a_change_that_lies_only_in_the_tail_is_seen():
    random = np.random.default_rng(2)
    reference = zipf(random, 300)
    is_rare = reference < np.sort(reference)[:, -SLOTS, None]
    candidate = reference + is_rare * random.normal(0, 0.5, reference.shape).astype(np.float32)
    truth = exact(reference, candidate).mean()
    assert estimated(reference, candidate).mean() == pytest.approx(truth, rel=0.03)


def test_a_flat_row_that_moves_far_does_not_read_low():
    random = np.random.default_rng(6)
    reference = random.normal(0, 1, (100, 8000)).astype(np.float32)
    candidate = reference + random.normal(0, 3, reference.shape).astype(np.float32)
    truth = exact(reference, candidate).mean()
    assert estimated(reference, candidate).mean() == pytest.approx(truth, rel=0.01)


def test_equal_rows_give_exactly_zero():
    reference = zipf(np.random.default_rng(3), 20)
    reference[0, 1:], reference[1] = -300, 0  # certain, and flat
    assert not estimated(reference, reference).any()


@pytest.mark.parametrize("width", [3, SLOTS - 1])
def test_a_vocabulary_that_fits_the_slots_is_exact(width):
    reference, candidate = np.random.default_rng(4).normal(0, 1, (2, 20, width)).astype("f4")
    np.testing.assert_allclose(estimated(reference, candidate), exact(reference, candidate), 0.1)


def test_a_candidate_that_rules_out_a_likely_token_is_refused():
    reference = zipf(np.random.default_rng(5), 2)
    candidate = reference.copy()
    candidate[1, reference[1].argmax()] = -np.inf
    with pytest.raises(ScorerError, match="infinite"):
        estimated(reference, candidate)


@pytest.mark.parametrize(
    ("windows", "per_document"), [(10, 1), (30, 1), (150, 1), (600, 3)], ids=str
)
def test_intervals_cover_95_percent_although_a_windows_tokens_are_correlated(windows, per_document):
    random, shared, own, trials = np.random.default_rng(windows), 0.4, 1.3, 600
    units = np.repeat(np.arange(windows), random.integers(5, 60, windows) * (1 + 90 // windows))
    blocks, covered, naive = Blocks(units), [], 0
    spread = np.hypot(shared, own)
    for _ in range(trials):
        effects = random.normal(0, shared, windows)[units // per_document]
        latent = effects + random.normal(0, own, len(units))
        estimates = [
            (blocks.positive_mean(np.exp(latent)), np.exp(spread**2 / 2)),  # as KL is
            (blocks.share(latent < 2), special.ndtr(2 / spread)),
            (blocks.mean(latent).exp(), 1),
        ]
        hits = [e.interval[0] <= truth <= e.interval[1] for e, truth in estimates]
        covered.append([*hits, blocks.p_value(latent) > 0.05])
        naive += abs(latent.mean()) < 1.96 * latent.std() / np.sqrt(len(latent))
    shares = np.mean(covered, axis=0)
    assert ((shares >= 0.9) & (shares <= 0.98)).all(), shares
    assert naive / trials < 0.8  # so the correlation is strong enough to matter


@pytest.mark.parametrize("lengths", [[500] * 4, [5000, *[10] * 20]])
def test_too_few_windows_give_no_interval(lengths):
    units = np.repeat(np.arange(len(lengths)), lengths)
    blocks, values = Blocks(units), np.random.default_rng(0).random(len(units))
    assert blocks.mean(values) == statistics.Estimate(pytest.approx(values.mean()), None)
    assert blocks.positive_mean(values).interval is blocks.share(values < 0.5).interval is None
    assert blocks.p_value(values) is None


@pytest.mark.parametrize(("lost", "gained"), [(0, 1), (3, 3), (12, 2), (40, 61)])
def test_the_paired_test_and_the_accuracys_interval_are_scipys(lost, gained):
    expected = stats.binomtest(lost, lost + gained)
    assert statistics.mcnemar(lost, gained) == pytest.approx(expected.pvalue)
    interval = statistics.wilson(lost / (lost + gained), lost + gained).interval
    assert interval == pytest.approx(tuple(expected.proportion_ci(method="wilson")))


def test_no_flips_are_no_evidence_and_many_tests_need_more_of_it():
    assert statistics.mcnemar(0, 0) == 1
    assert statistics.holm([0.04]) == [True]
    assert statistics.holm([0.04, 0.001, 0.03]) == [False, True, False]
    assert statistics.holm([0.04, 0.001, 0.02]) == [True, True, True]
