"""What models of several outputs, and of derivatives, share: an output index as a last input."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from covary.auto.config import FitConfig
from covary.auto.problem import build_problem
from covary.auto.weights import merge_copies
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.parameters import Scales
from covary.gp import GP
from covary.inference.views import StackedView, append_output_index
from covary.likelihoods.additive import Gaussian, GroupedGaussian
from covary.model.fitted import FittedGP
from covary.training.context import FitContext
from covary.training.problem import Problem
from covary.training.result import FitResult


class Output(NamedTuple):
    """An output's rows, in its own units and with precisions for weights, and its own problem."""

    data: Dataset
    problem: Problem
    row_count: int
    row_indices: Array | None
    unit_weight: float | None

    @classmethod
    def from_data(cls, config: FitConfig, data: Dataset, context: FitContext) -> Output:
        context = replace(context, notes=[])
        rows, row_indices, unit_weight = merge_copies(config, data, context)
        if (weight := rows.weight) is not None:
            known_variance = None if rows.known_variance is None else rows.known_variance / weight
            rows = replace(
                rows, known_variance=known_variance, weight=None, precision=weight, copies=None
            )
        return cls(rows, build_problem(config, rows, context), len(data), row_indices, unit_weight)

    def build_fitted_gp(
        self, gp: GP, output_index: int, joint: FitResult, notes: list[str]
    ) -> FittedGP:
        """`gp` is this output's own, at the learned parameters."""
        gp = gp.replace(basis=None)
        view = StackedView(gp, joint.posterior, output_index)
        return FittedGP(
            replace(joint, posterior=view, template=gp),
            self.row_count,
            self.problem.scales,
            [*self.problem.context.notes, *notes],
            gp.log_jacobian(self.data),
            self.unit_weight,
            self.row_indices,
        )


def stack_rows(groups: list[Dataset]) -> Dataset:
    parts = (
        replace(rows, X=append_output_index(rows.X, i), exposure=None)
        for i, rows in enumerate(groups)
    )
    return reduce(Dataset.concatenate_rows, parts)


def add_index_scale(scales: Scales) -> Scales:
    return replace(scales, std=np.append(scales.std, 1.0), rms=np.append(scales.rms, 1.0))


def move_noise_to_rows(gp: GP, rows: Dataset) -> tuple[GP, Dataset]:
    """Move the groups' noise into the rows, so that any method can condition on them."""
    if not isinstance(noise := gp.likelihood, GroupedGaussian):
        return gp, rows
    precision = 1 / noise.compute_noise_variance(replace(rows, known_variance=None))
    return gp.replace(likelihood=Gaussian(1.0)), replace(rows, precision=precision)
