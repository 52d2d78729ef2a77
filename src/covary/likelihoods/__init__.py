"""Observation models p(y | f). Pass one, or its name, as `likelihood`."""

from covary.likelihoods.additive import Additive, Gaussian, StudentT
from covary.likelihoods.base import Likelihood, RegressionLikelihood
from covary.likelihoods.binomial import Binomial
from covary.likelihoods.censored import CensoredGaussian
from covary.likelihoods.counts import NegativeBinomial, Poisson
from covary.likelihoods.labels import Bernoulli, Multiclass
from covary.likelihoods.ordinal import Ordinal

__all__ = [
    "Additive",
    "Bernoulli",
    "Binomial",
    "CensoredGaussian",
    "Gaussian",
    "Likelihood",
    "Multiclass",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "RegressionLikelihood",
    "StudentT",
]
