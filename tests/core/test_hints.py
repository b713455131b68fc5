"""A hint names the right thing or none, and an interaction is found in either order."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import mixed_frame

import betahat as bh
from betahat.errors import suggestion

FRAME = mixed_frame(np.random.default_rng(0), 200)
FIT = bh.lm("y ~ a * x * log(w)", FRAME)


@pytest.mark.parametrize(
    ("written", "named"),
    [
        ("x:a = 0", "a:x = 0"),
        ("log(w) : x = 1", "x:log(w) = 1"),
        ("2 * (x:a[T.a001] - log(w):x:a[T.a002]) = x", "2 * (a[T.a001]:x - a[T.a002]:x:log(w)) = x"),
    ],
)
def test_an_interaction_may_be_written_in_any_order(written, named):
    assert FIT.test(written).statistic == FIT.test(named).statistic


def test_weights_by_name_take_either_order():
    assert_allclose(FIT.estimate({"slope": {"log(w):x": 1}}).estimate, FIT.coef["x:log(w)"])


@pytest.mark.parametrize(
    ("word", "known", "hint"),
    [
        ("b:a", ["a", "b", "a:b", "b:c"], "Did you mean 'a:b'?"),
        ("Income", ["income", "incomes"], "Did you mean 'income'?"),
        ("dose3", ["dose1", "dose2", "age"], "Choose from: dose1, dose2."),
        ("2012", ["2010", "2011"], "Choose from: 2010, 2011."),
        ("g[T.a]", ["x", "g[T.b]", "g[T.c]"], "Choose from: g[T.b], g[T.c]. A reference level has no coefficient."),
    ],
)
def test_another_number_or_level_is_not_offered_as_a_slip(word, known, hint):
    assert suggestion(word, known) == hint


def test_a_link_given_as_the_family_points_to_link():
    with pytest.raises(bh.BetahatError, match='family="binomial", link="probit"'):
        bh.glm("I(y > 0) ~ x", FRAME, family="probit")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bh.lm("y ~ x", FRAME, cluster="a"), "fit.robust(cluster='a')"),
        (lambda: bh.lm("y ~ x", FRAME, family="poisson"), "glm("),
        (lambda: bh.rq("y ~ x", FRAME, weight="w"), "Did you mean 'weights'?"),
        (lambda: FIT.robust(clusters="a"), "Did you mean 'cluster'?"),
    ],
)
def test_an_unknown_keyword_says_where_its_job_is_done(call, words):
    with pytest.raises(bh.BetahatError) as raised:
        call()
    assert words in str(raised.value) and isinstance(raised.value, TypeError)
