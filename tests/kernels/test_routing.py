import numpy as np
import pytest

from cpuinfer.kernels.ops.experts.dispatch import make_routes
from cpuinfer.kernels.ops.experts.routing import SelectExperts
from cpuinfer.model.weights.projection import whole_vectors
from tests.support.runners import rows_of, run

PLAIN = {"normalize": False, "epsilon": 0, "sigmoid": False, "correction": None}
PLAIN |= {"groups": 1, "open_groups": 1, "group_best": 1}


def route(logits, chosen, **fields):
    count, experts = logits.shape
    routes = make_routes(count, experts, chosen)
    fields = PLAIN | {"factors": np.ones(experts, np.float32)} | fields
    run(SelectExperts(logits=rows_of(logits), routes=routes, **fields))
    return routes.expert.reshape(count, chosen), routes.weight.reshape(count, chosen)


def highest(values, count):
    return np.sort(np.argsort(-values, kind="stable")[:, :count])


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize(("experts", "chosen"), [(512, 10), (5, 5), (17, 1)])
def test_ties_go_to_the_lowest_expert(experts, chosen, sigmoid):
    logits = np.random.default_rng(0).integers(-4, 4, (9, experts)).astype(np.float32)
    assert np.array_equal(route(logits, chosen, sigmoid=sigmoid)[0], highest(logits, chosen))


@pytest.mark.parametrize(("sigmoid", "best"), [(False, 1), (True, 2)])
def test_only_the_best_groups_are_chosen_from_and_weights_leave_out_the_correction(sigmoid, best):
    random = np.random.default_rng(1)
    logits = random.standard_normal((40, 60), np.float32)
    correction, factors = random.standard_normal((2, 60), np.float32)
    odds = np.exp(logits.astype(float))
    scores = odds / (1 + odds if sigmoid else odds.sum(1, keepdims=True))
    ranks = (scores + correction * sigmoid).reshape(40, 6, 10)
    closed = highest(-np.sort(ranks)[..., -best:].sum(-1), 4)
    np.put_along_axis(ranks, closed[..., None], -np.inf, 1)
    expected = highest(ranks.reshape(40, 60), 7)
    picked = np.take_along_axis(scores, expected, 1)

    experts, weights = route(
        logits, 7, sigmoid=sigmoid, correction=whole_vectors(correction) if sigmoid else None,
        groups=6, open_groups=2, group_best=best, normalize=True, epsilon=0.5, factors=factors,
    )  # fmt: skip
    assert np.array_equal(experts, expected)
    np.testing.assert_allclose(
        weights, picked / (picked.sum(1)[:, None] + 0.5) * factors[expected], 1e-5
    )


@pytest.mark.parametrize("sigmoid", [False, True])
def test_logits_that_are_not_finite_still_give_distinct_experts(sigmoid):
    logits = np.random.default_rng(2).choice([np.nan, np.inf, -np.inf, 0], (30, 24))
    experts = route(logits, 6, sigmoid=sigmoid, groups=4, open_groups=1, group_best=2)[0]
    assert (np.diff(experts) > 0).all() and experts.min() >= 0 and experts.max() < 24
