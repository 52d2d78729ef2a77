"""One Matérn kernel in place of the default kernel, on small tables where it is far likelier.

The hierarchical prior expects rough terms, noise, and similar columns. Few rows cannot overrule
that, even where the function is smooth, or depends on only a few columns.
"""

import math
from dataclasses import replace

from covary.auto.default_kernel import build_matern_kernel
from covary.auto.given_kernel import fit_exact
from covary.auto.thresholds import Thresholds
from covary.core.dataset import Dataset
from covary.core.target_transform import TargetTransform
from covary.kernels import Place
from covary.likelihoods import Gaussian
from covary.training.problem import Problem
from covary.training.result import FitResult


def try_matern_kernel(
    problem: Problem, data: Dataset, baseline: FitResult, thresholds: Thresholds
) -> FitResult | None:
    """Return that fit, if its evidence beats `baseline`'s by a nat for each of its parameters.

    `data` is the problem's rows, in the target's units.
    """
    context, transform, input_count = problem.context, baseline.gp.transform, data.X.shape[1]
    if not (
        problem.is_learning
        and problem.choose_kernel
        and isinstance(baseline.gp.likelihood, Gaussian)
        and not any(isinstance(term, Place) for term in baseline.gp.kernel.get_terms())
    ):
        return None

    def fit_matern(
        transform: TargetTransform | None, min_evidence: float = -math.inf
    ) -> tuple[FitResult, list[str]]:
        kernel = build_matern_kernel(input_count, problem.categorical)
        template = problem.template.replace(kernel=kernel, transform=transform)
        rows, trial_context = template.standardize_data(data), replace(context, notes=[])
        trial = replace(problem, template=template, data=rows, context=trial_context)
        result = fit_exact(trial, thresholds, min_evidence - template.log_jacobian(data))
        return result, trial_context.notes

    def compute_evidence(result: FitResult) -> float:
        return result.posterior.log_evidence + result.gp.log_jacobian(data)

    with context.stop.run_optional():
        # Akaike's criterion. The trial ends early unless its first optimum gains half of that.
        baseline_evidence, parameter_count = compute_evidence(baseline), input_count + 2
        fits = [fit_matern(transform, baseline_evidence + parameter_count / 2)]
        if compute_evidence(fits[0][0]) > baseline_evidence + parameter_count:
            if transform and transform.power != 1:  # That power was learned for the other kernel.
                fits.append(fit_matern(replace(transform, power=1.0)))
            best, notes = max(fits, key=lambda fit: compute_evidence(fit[0]))
            context.add_note("Chose one smooth kernel, as that is far likelier than the default.")
            context.notes.extend(notes)
            return best
    return None
