"""The exact GP: one Cholesky factorisation of all the rows."""

from functools import cached_property

import numpy as np

from covary.compute import Array, factor, get_namespace, linalg
from covary.compute.dispatch import run_with_deferred_checks, to_scalar
from covary.compute.memory import require_memory
from covary.compute.neighbours import subsample_rows
from covary.compute.pairs import Cross
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.base import Method
from covary.inference.coefficients import Coefficients
from covary.inference.gram import Gram
from covary.inference.posterior import LowRankPosterior, Moments
from covary.inference.row_predictors import ExactRowPredictor, RowPredictor
from covary.kernels.derivatives import WithDerivatives
from covary.kernels.random_features import Functions
from covary.likelihoods.additive import LOG_2PI

# Without a minimum jitter, a noise-free objective would be discontinuous where the jitter changes.
OBJECTIVE_JITTER = 1e-11
# Finite differences round a kernel's values to about 1e-10, so the jitter must exceed that.
_DERIVATIVE_JITTER = 1e-9
# Below this ratio of noise to prior variance, `update` is unstable, so it factorises again.
_SINGULAR_NOISE = 1e-8


def _factorise_covariance(gram: Gram, noise: Array, min_jitter: float) -> tuple[Array, float]:
    def build_covariance() -> Array:
        K = gram.build_lower()
        linalg.get_diagonal(K)[:] += noise
        return K

    return factor.factorize_with_jitter(build_covariance, min_jitter)


def _compute_log_evidence(
    gp: GP, data: Dataset, alpha: Array, log_determinant: float
) -> tuple[float, Coefficients | None]:
    """Return the log marginal likelihood, and the coefficients that it integrates over."""
    n, target_count = data.y.shape
    quadratic_form = to_scalar((data.y * alpha[:, :target_count]).sum())
    value = -0.5 * (quadratic_form + target_count * (log_determinant + n * LOG_2PI))
    value += gp.gaussian.compute_replicate_log_density(data)[0]
    if gp.basis is None:
        return value, None
    coefficients = Coefficients.from_products(alpha.T @ gp.basis(data.X))
    return value + coefficients.log_gain, coefficients


def estimate_exact_bytes(n_rows: int, matrix_count: float) -> float:
    return 8.0 * matrix_count * n_rows**2


def require_exact_memory(gp: GP, n_rows: int, *, gradient: bool = False) -> None:
    matrix_count = 1 + 1.5 * len(gp.kernel.get_terms()) if gradient else 1
    require_memory(
        estimate_exact_bytes(n_rows, matrix_count),
        f"an exact GP on {n_rows:,} rows",
        "use method='auto', which approximates",
        resident=True,
    )


def _solve_weights(gp: GP, data: Dataset) -> tuple[Array, Array, float]:
    """Return L, α and the jitter."""
    require_exact_memory(gp, len(data))
    L, jitter = _factorise_covariance(
        Gram(gp.kernel, data.X), gp.gaussian.compute_noise_variance(data), 0.0
    )
    return L, factor.solve_cholesky(L, gp.append_basis(data.X, data.y)), jitter


class Exact(Method):
    """No approximation. Time grows as rows³ and memory as rows²; a model keeps its rows."""

    def objective(self, gp: GP, data: Dataset) -> tuple[float, Array]:
        """Return log N(y | 0, K + noise), summed over targets, and its gradient."""
        require_exact_memory(gp, len(data), gradient=True)
        result = run_with_deferred_checks(
            lambda: (self._compute_value_and_gradient(gp, data), None)
        )[0]
        return float(result[0]), result[1:]

    def _compute_value_and_gradient(self, gp: GP, data: Dataset) -> Array:
        gram = Gram(gp.kernel, data.X, differentiable=True)
        has_derivatives = isinstance(gp.kernel, WithDerivatives)
        min_jitter = _DERIVATIVE_JITTER if has_derivatives else OBJECTIVE_JITTER
        L, jitter = _factorise_covariance(
            gram, gp.gaussian.compute_noise_variance(data), min_jitter
        )
        alpha = factor.solve_cholesky(L, gp.append_basis(data.X, data.y))
        value, coefficients = _compute_log_evidence(
            gp, data, alpha, factor.compute_log_determinant(L)
        )
        alpha = coefficients.compute_pseudo_targets(alpha) if coefficients else alpha
        # G = ½(ααᵀ − (K + noise)⁻¹); an entry below the diagonal also counts for its transpose.
        inverse = factor.compute_lower_gram_(factor.invert_lower_(L))
        G = linalg.add_gram_(inverse, alpha.T, previous_weight=-data.y.shape[1])
        linalg.get_diagonal(G)[:] *= (1 + jitter) / 2
        grad_repeats = gp.gaussian.compute_replicate_log_density(data)[1]
        grad_noise = gp.gaussian.backward(data, linalg.get_diagonal(G), grad_repeats)
        return np.concatenate([[value], gram.backward(G)[0], grad_noise])

    def compute_evidence(self, gp: GP, data: Dataset) -> float:
        """Return the log marginal likelihood alone, which needs no inverse."""
        L, alpha, _ = _solve_weights(gp, data)
        return _compute_log_evidence(
            gp, data, np.asarray(alpha), float(factor.compute_log_determinant(L))
        )[0]

    def condition(self, gp: GP, data: Dataset) -> ExactPosterior:
        return ExactPosterior.from_data(gp, data)


class ExactPosterior(LowRankPosterior):
    """Stores `data`, and computes the Cholesky factor lazily.

    A model file also supplies `alpha`, `coefficients` and `log_evidence`, so that predicting a
    mean needs no factorisation.
    """

    data: Dataset

    def __init__(
        self,
        gp: GP,
        data: Dataset,
        alpha: Array | None = None,
        coefficients: Coefficients | None = None,
        log_evidence: float | None = None,
        precision: str = "float64",
    ) -> None:
        self.precision = precision
        self.gp, self.data, self.noise = gp, data, gp.gaussian.compute_noise_variance(data)
        if alpha is not None:
            self.alpha = alpha
        if log_evidence is not None:
            self._evidence = log_evidence, coefficients

    @classmethod
    def from_data(cls, gp: GP, data: Dataset, precision: str = "float64") -> ExactPosterior:
        """Factorise the rows' covariance, and return the finished posterior."""
        posterior = cls(gp, data, precision=precision)
        posterior._evidence = posterior._compute_evidence() if len(data) else (0.0, None)
        return posterior

    @cached_property
    def _solution(self) -> tuple[Array, Array, float]:
        """L⁻¹, α and the jitter."""
        L, alpha, jitter = _solve_weights(self.gp, self.data)
        return linalg.zero_upper_(factor.invert_lower_(L)), alpha, jitter

    @property
    def points(self) -> Array:
        return self.data.X

    @cached_property
    def alpha(self) -> Array:
        """(K + noise)⁻¹ [y, H]."""
        return self._solution[1]

    @property
    def weights(self) -> Array:
        return self.alpha

    @property
    def inverse_factors(self) -> list[Array]:
        return [self._solution[0]]

    @property
    def jitter(self) -> float:
        return self._solution[2]

    @cached_property
    def _evidence(self) -> tuple[float, Coefficients | None]:
        return self._compute_evidence()

    def _compute_evidence(self) -> tuple[float, Coefficients | None]:
        log_determinant = -float(factor.compute_log_determinant(self.inverse_factors[0]))
        return _compute_log_evidence(self.gp, self.data, np.asarray(self.alpha), log_determinant)

    @property
    def log_evidence(self) -> float:  # type: ignore[override]
        return self._evidence[0]

    @property
    def coefficients(self) -> Coefficients | None:  # type: ignore[override]
        return self._evidence[1] if self.gp.basis else None

    def _build_row_predictor(self) -> RowPredictor | None:
        return ExactRowPredictor([self]) if self.predictor.is_compiled else None

    def _predict_leave_one_out(self, index: Array | slice) -> Moments:
        # With P = (K + noise)⁻¹, row i's residual is α_i / P_ii and its variance is 1 / P_ii.
        variance, rows = (
            1 / linalg.compute_squared_column_norms(self.inverse_factors[0])[index, None],
            self.data[index],
        )
        mean = self.gp.append_basis(rows.X, rows.y) - self.alpha[index] * variance
        return Moments.from_blocks([Moments(mean, variance - self.noise[index, None], mean[:, :0])])

    def predict_held_out_group(self, index: Array) -> Array:
        """Return the means at the rows in `index`, all held out together, ignoring any basis."""
        columns = np.asarray(self.inverse_factors[0][:, index])
        return np.asarray(
            self.data.y[index] - np.linalg.solve(columns.T @ columns, np.asarray(self.alpha)[index])
        )

    @property
    def _representative_rows(self) -> Array:
        """Excludes derivative observations, because nothing is predicted at them."""
        X = self.points
        return subsample_rows(X[X[:, -1] == 0] if isinstance(self.kernel, WithDerivatives) else X)

    def _sample_errors(self, prior: Functions, rng: np.random.Generator) -> Functions:
        inverse_factor, f = np.asarray(self.inverse_factors[0]), prior(self.points)
        noise = self.noise + self.jitter * np.mean(f**2)
        y = f + np.sqrt(noise)[:, None] * rng.standard_normal(f.shape)
        return self._subtract_kernel_expansion(prior, inverse_factor.T @ (inverse_factor @ y))

    def update(self, new_data: Dataset) -> ExactPosterior:
        """Add rows in O(n²) each, by bordering L⁻¹."""
        xp, n = get_namespace(self.inverse_factors[0]), len(self.data)
        updated = ExactPosterior(
            self.gp, self.data.concatenate_rows(new_data), precision=self.precision
        )
        noise = updated.noise[n:]
        if (
            self.jitter
            or not noise.min() > _SINGULAR_NOISE * self.kernel.compute_diagonal(new_data.X).max()
        ):
            return updated
        require_exact_memory(self.gp, len(updated.data))
        inverse_factor = xp.zeros((len(updated.data),) * 2)
        inverse_factor[:n, :n] = self.inverse_factors[0]
        cross = self.kernel.evaluate(Cross(new_data.X, self.points))[0]
        innovation = self.gp.append_basis(new_data.X, new_data.y) - cross @ self.weights
        border = linalg.multiply_lower_(cross, self.inverse_factors[0], transpose=True)
        schur = linalg.add_gram_(Gram(self.kernel, new_data.X).build_lower(), border.T, -1.0)
        linalg.get_diagonal(schur)[:] += noise
        inverse_factor[n:, n:] = corner = linalg.zero_upper_(
            factor.invert_lower_(factor.factorize_cholesky_(schur))
        )
        inverse_factor[n:, :n] = -corner @ linalg.multiply_lower_(border, self.inverse_factors[0])
        alpha = inverse_factor[n:].T @ (corner @ innovation)
        alpha[:n] += self.weights
        updated._solution = inverse_factor, alpha, 0.0
        return updated
