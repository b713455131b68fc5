"""The eliminations against the covariance matrix written out."""

import numpy as np
import pytest
from mixed.mixed_data import close, school

import betahat as bh
from betahat.design.build import build_design
from betahat.models.linear.solver import fit_design
from betahat.models.mixed import coupling, cross_products
from betahat.models.mixed.problem import Problem
from betahat.models.mixed.terms import random_groupings
from betahat.models.reml.parameters import lower_triangle

TERMS = [
    "(1 | a)",
    "(x + z | c)",
    "(x || a) + (1 | c)",
    "(x | a) + (z | b) + (x | c)",
    "(1 | a) + (1 | b) + (1 | c) + (0 + x | c:f)",
    "(1 | c) + (1 | k)",
    "(x | c) + (z | k) + (1 | m) + (0 + f | a)",
]


def check_against_dense(terms, data, singular):
    design = build_design(f"y ~ x + f + {terms}", data, weights="w", parts=["random"])
    solved, block, rng = fit_design(design).solved, design.reduce(lambda block: block), np.random.default_rng(0)
    problem = Problem.of(design, random_groupings(design), solved.root, solved.coef, solved.residual_norm, True)
    roots = np.sqrt(block.weights)
    basis = np.vstack([block.x.times(solved.root), solved.residuals(block) / solved.residual_norm]) * roots
    slopes, theta = [], []
    for grouping in problem.groupings:
        z = grouping.columns(block).matrix().toarray() * roots[:, None]
        slopes += [z @ np.kron(each, np.eye(grouping.levels.size)) @ z.T for each in grouping.directions]
        for own in grouping.components:
            root = rng.normal(size=(own.size, own.size - singular))
            theta += list((root @ root.T)[lower_triangle(own.size)])
    sigma = np.eye(len(data)) + np.tensordot(theta, slopes, 1)
    precision, found = np.linalg.inv(sigma), problem.covariance(np.array(theta))
    moved, scaled, mix = precision @ np.array(slopes), basis @ precision, rng.normal(size=(len(basis), 2))
    close(found.log_det, np.linalg.slogdet(sigma)[1], 1e-10, 1e-10)
    close(found.gram, scaled @ basis.T, 1e-8, 1e-12)
    close(found.slopes()[0], np.trace(moved, axis1=1, axis2=2), 1e-8, 1e-9)
    close(found.slopes()[1], scaled @ np.array(slopes) @ scaled.T, 1e-8, 1e-10)
    images = np.array(slopes) @ scaled.T
    products = np.einsum("iak,jak->ij", images @ mix, precision @ images @ mix)
    close(found.information(mix, True), np.einsum("iab,jba->ij", moved, moved) - 2 * products, 1e-7, 1e-8)
    image = np.tensordot(direction := rng.normal(size=len(theta)), images, 1)
    close(found.squared(direction[None]), image.T @ precision @ image, 1e-7, 1e-9)


@pytest.mark.parametrize("singular", [0, 1])
@pytest.mark.parametrize("terms", TERMS)
def test_derivatives_match_the_dense_formulas(terms, singular):
    check_against_dense(terms, school(120), singular)


@pytest.mark.parametrize("share", [0.05, 1])
def test_sparse_crossing_matches_the_dense_formulas(monkeypatch, share):
    monkeypatch.setattr(coupling, "_DENSE_SHARE", share)
    monkeypatch.setattr(coupling, "_SMALL", 0)
    data = school(120).assign(k=np.random.default_rng(0).integers(30, size=120))
    check_against_dense("(x | c) + (z | k) + (1 | m)", data, 0)


def test_levels_that_fall_apart_match_the_dense_formulas(monkeypatch):
    data, formula = school(120), "y ~ x + (1 | b) + (1 | b:f) + (x | c)"
    expected = bh.lmer(formula, data)
    monkeypatch.setattr(cross_products, "_PART_EFFECTS", 10)
    check_against_dense(formula[8:], data, 0)
    fit, new = bh.lmer(formula, data), data.assign(c=np.roll(data.c, 1))
    assert len(fit.problem.products.parts) > 3
    close(fit.predict(new, "prediction"), expected.predict(new, "prediction"), 1e-5)
