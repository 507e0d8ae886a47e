"""A Gaussian process over a grid, which learns from the trials how much each knob matters."""

import math
from statistics import NormalDist

import numpy as np

from tmabench.tuning.grid import Floats, Grid, Points

# The prior on the logarithms of the weights: its mean gives a kernel of exp(-2 * mean distance).
_TOTAL_WEIGHT = 2.0
_SPREAD_OF_ALL, _SPREAD_OF_KNOB, _SPREAD_OF_GROUP = 0.5, 0.8, 0.6
_NOISE, _SPREAD_OF_NOISE = 0.02, 1.0

_STEP = 0.15
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def normal_scores(costs: Floats) -> Floats:
    """Ranks as a standard normal, the fastest highest. Unlike times they have no outliers, and failures fit in."""
    _, position, counts = np.unique(-costs, return_inverse=True, return_counts=True)
    quantiles = (np.cumsum(counts) - counts / 2) / len(costs)
    return np.array(list(map(NormalDist().inv_cdf, quantiles.tolist())))[position]


class Process:
    """The kernel is exp(-sum of weight * distance). Each `fit` carries on from the weights of the one before."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        knobs = grid.knob_of_group
        same_knob = knobs[:, None] == knobs
        covariance = np.zeros((len(knobs) + 1, len(knobs) + 1))
        covariance[:-1, :-1] = (
            _SPREAD_OF_ALL**2 + _SPREAD_OF_KNOB**2 * same_knob + _SPREAD_OF_GROUP**2 * np.eye(len(knobs))
        )
        covariance[-1, -1] = _SPREAD_OF_NOISE**2
        self._prior_mean = np.log(np.append(_TOTAL_WEIGHT / len(set(knobs)) / same_knob.sum(axis=1), _NOISE))
        self._prior_root = np.linalg.cholesky(covariance)
        # The logarithms of each group's weight and of the noise, in units that make their prior a standard normal.
        self._parameters = np.zeros(len(covariance))
        self._gradient_scale = np.ones(len(covariance))

    def fit(self, points: Points, scores: Floats, pending: Points, steps: int) -> None:
        """Takes `steps` toward the most probable weights, then conditions on the scores.

        A pending point is taken to score as predicted. That removes the doubt around it, so a batch spreads out.
        """
        features = self._grid.features(points)
        for _ in range(steps):
            gradient = self._gradient(features, scores)
            self._gradient_scale = 0.7 * self._gradient_scale + 0.3 * gradient**2
            self._parameters += _STEP * gradient / np.sqrt(np.maximum(self._gradient_scale, 0.25))
        weights, noise = self._weights()
        self._scale = np.sqrt(weights)
        self._known = np.vstack([features, self._grid.features(pending)]) * self._scale
        covariance = _kernel(self._known, self._known) + noise * np.eye(len(self._known))
        # The factor is triangular, so its leading block is that of the scored points alone.
        self._whitener = np.linalg.inv(np.linalg.cholesky(covariance))
        scored = self._whitener[: len(points), : len(points)]
        self._mean, self._alpha, self._variance = _condition(scored.T @ scored, scores)
        self._best = float((self._mean + covariance[:, : len(points)] @ self._alpha).max())

    def expected_improvement(self, points: Points) -> Floats:
        cross = _kernel(self._grid.features(points) * self._scale, self._known)
        gain = self._mean + cross[:, : len(self._alpha)] @ self._alpha - self._best
        explained = np.square(cross @ self._whitener.T).sum(axis=1)
        spread = np.sqrt(self._variance * np.maximum(1 - explained, 1e-9))
        z = gain / spread
        improvement: Floats = gain * _erfc(-z / math.sqrt(2)) / 2 + spread * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        return improvement

    def _weights(self) -> tuple[Floats, float]:
        """Of each feature, and the noise as a share of the variance."""
        values = np.exp(self._prior_mean + self._prior_root @ self._parameters)
        return values[self._grid.group_of_feature], float(values[-1]) + 1e-6

    def _gradient(self, features: Floats, scores: Floats) -> Floats:
        """Of the log posterior, with the mean and the variance at their most likely."""
        weights, noise = self._weights()
        scaled = features * np.sqrt(weights)
        kernel = _kernel(scaled, scaled)
        precision = np.asarray(np.linalg.inv(kernel + noise * np.eye(len(scores))), np.float64)
        _, alpha, variance = _condition(precision, scores)
        by_covariance = (np.outer(alpha, alpha) / variance - precision) / 2
        pull = by_covariance * kernel
        by_feature = 2 * ((scaled * (pull @ scaled)).sum(axis=0) - pull.sum(axis=1) @ np.square(scaled))
        by_logarithm = np.append(np.bincount(self._grid.group_of_feature, by_feature), noise * np.trace(by_covariance))
        gradient: Floats = self._prior_root.T @ by_logarithm - self._parameters
        return gradient


def _kernel(left: Floats, right: Floats) -> Floats:
    exponent: Floats = left @ (2 * right.T)
    exponent -= np.square(left).sum(axis=1)[:, None]
    exponent -= np.square(right).sum(axis=1)
    return np.exp(exponent, out=exponent)


def _condition(precision: Floats, scores: Floats) -> tuple[float, Floats, float]:
    """The most likely mean, each point's coefficient in a prediction, and the most likely variance."""
    mean = float(precision.sum(axis=0) @ scores / precision.sum())
    alpha = precision @ (scores - mean)
    return mean, alpha, max(float(alpha @ (scores - mean)) / len(scores), 1e-3)
