"""Every tuned constant of `auto`, with its reason. A fit takes them from its `FitConfig`."""

from dataclasses import dataclass, field
from typing import NamedTuple


class InitialValues(NamedTuple):
    """The centre of the default prior. Variances are fractions of the target's."""

    smooth_variance: float = 0.5
    rough_variance: float = 0.3
    additive_variance: float = 0.1
    spatial_variance: float = 0.15
    spatial_smoothnesses: tuple[float, float] = (0.5, 2.5)
    lengthscale: float = 2.0  # A multiple of the typical distance between two rows.
    linear_range: float = 3.0  # In standard deviations, beyond which `Asinh` is logarithmic.
    time_lengthscale: float = 0.5  # Of the space × time term, in standard deviations.
    drift_lengthscale: float = 1.0  # Of the category × time term, likewise.
    drift_category_weight: float = 2.0  # There, two categories have the correlation exp(−this).
    equality_weight: float = 0.3  # Of equal numbers, relative to equal categories.
    smooth_category_weight: float = 0.5  # In the smooth term, relative to the rough term.
    contrast_weight: float = 0.4  # Of a contrast of correlated columns, relative to a column.
    power: float = 0.73
    # In a joint model of several outputs:
    factor_count: int = 3
    common_variance: float = 0.8
    min_output_variance: float = 0.05
    difference_variance: float = 0.1
    common_noise_variance: float = 0.05
    intercept_variance: float = 4.0


class PriorStds(NamedTuple):
    """The default prior's standard deviations. Those of effects are on log parameters."""

    amplitude: float = 2.0
    term: float = 1.5
    column: float = 0.4
    lengthscale: float = 0.4
    variance: float = 0.7
    equality: float = 0.5
    segment_slope: float = 0.6
    linear_range: float = 0.5
    power: float = 2.0
    anisotropy: float = 0.4
    loading: float = 0.4
    output_variance: float = 3.0
    coefficient: float = 1000.0  # Of a mean, in residual standard deviations: all but flat.
    linked_coefficient: float = 10.0  # In log odds or log rates, it must bound separable data.


@dataclass(frozen=True)
class Thresholds:
    """A tuple of counts is in ascending order, such as a minimum and a maximum."""

    # A random sample of this size gives a statistic of a table to about 1%.
    sample_rows: int = 5000
    # More rows than these hardly move a few parameters, or a choice of inducing points.
    pilot_rows: int = 10_000
    # Held-out rows that compare two models: enough to show `min_gain`, and cheap to predict.
    scored_rows: tuple[int, int] = (400, 1000)
    # The relative fall in held-out RMSE that repays a slower model.
    min_gain: float = 0.03

    # The default kernel
    initial: InitialValues = field(default_factory=InitialValues)
    prior_stds: PriorStds = field(default_factory=PriorStds)
    # Principal variances of standardised columns: below is rounding, and above is seen without.
    contrast_variances: tuple[float, float] = (1e-6, 0.3)
    # Each contrast costs as much as a column.
    max_contrasts: int = 12

    # Fewer whole numbers cannot show that their order is arbitrary.
    min_identifier_values: int = 8
    # One minus the correlation of adjacent values' mean targets: 1 for names, and 0 for a trend.
    min_identifier_roughness: float = 0.6
    # The fraction of the target's variance between those means. Noise alone is rough too.
    min_identifier_variance: float = 0.2

    # The stochastic learner
    # A batch's matrices fit the second-level cache.
    batch_rows: int = 320
    # A search tree is built on these rows in each round of batches.
    pool_rows: int = 100_000
    # Steps on small and on long tables, where learning has levelled off.
    step_counts: tuple[int, int] = (50, 150)
    # Past the pool, steps are fewer and take more pairs of batches, up to one batch for 16 cores.
    max_pair_count: int = 8
    # However exact the gradient, parameters need these steps to converge from the prior's mean.
    min_long_table_steps: int = 40
    # Few rows move the posterior little from the prior.
    tiny_table_steps: int = 20
    # Past these rows, each row adds a step until the count is that of a small table.
    tiny_table_rows: int = 60
    # A longer table supports finer parameters, so it takes a step for each of these rows.
    rows_per_step: int = 300
    # In nats per row. Steps that gain more, as under little noise, continue to the maximum.
    min_step_gain: float = 0.025
    # The weight of leave-one-out error in the objective, as the evidence misleads on labels.
    leave_one_out_weight: float = 0.7
    # On fewer rows that error is too noisy, so here its weight is halved.
    leave_one_out_rows: int = 200
    # The weight of later rows' error, relative to that one. It sees a season, but few periods.
    forward_weight: float = 0.3
    # Relative to held-out groups' error. The evidence is mostly of differences within groups.
    group_evidence_weight: float = 0.05
    # Sweeps of expectation propagation on a batch. A noisy gradient needs no convergence.
    batch_sweeps: int = 5
    # From a long start, learning never finds a fast wave; a short start must cut its MSE by this.
    short_start_gain: float = 0.5
    # Past the pool, steps use true neighbours, which are searched for again in each round.
    tuning_rounds: int = 3
    # In each round. The parameters then move about as far as those neighbours stay valid.
    tuning_steps: int = 12
    # Rows in each of a step's two draws. With fewer, the result varies more between seeds.
    tuning_rows: int = 1024
    # In target standard deviations. Smaller neighbour errors say little about gaps in the data.
    full_tuning_error: float = 0.5

    # Past these rows, search trees would take most of learning's time, so it uses clusters.
    max_unclustered_rows: int = 1_000_000
    # Fewer clusters would leave parts of the inputs unseen.
    cluster_count: int = 64
    # In each cluster. Most of them then have their true neighbours.
    cluster_rows: int = 5000

    # Conditioning
    # The average over parameters has an antithetic pair of draws for each of these row counts that
    # the table does not exceed. Its gain falls with the rows, and each draw slows every prediction.
    max_mixture_rows: tuple[int, ...] = (320, 1000)
    # Here one factorisation takes about as long as the approximations do.
    max_exact_rows: int = 4000
    # Neighbours at the start. Fewer screen too little, and more gain only on smooth functions.
    neighbour_counts: tuple[int, int] = (30, 60)
    # Where doubling ends, as a prediction's time grows as their cube.
    max_neighbours: int = 480
    # In denser tables, more neighbours average more noise.
    rows_per_neighbour: int = 300
    # With inducing points, each pair of neighbours costs a product of their features.
    max_neighbours_with_points: int = 120
    # Inducing points with neighbours. Time grows as their square.
    point_counts: tuple[int, int] = (600, 1000)
    # Between those, a denser table resolves more points.
    rows_per_point: int = 14
    # Each point stores a feature for every row. This bounds them to 320 MB.
    max_feature_values: int = 40_000_000
    # Past these rows, search trees take that memory.
    full_feature_rows: int = 200_000
    # Points must divide the variance of an observation, or else that of f, by these.
    point_variance_gains: tuple[float, float] = (1.01, 1.5)
    # Points treat their residual as noise, which fails where it is this many times the true noise.
    max_irreducible_ratio: float = 30.0

    # Calibration
    # Fewer errors cannot show a variance's trend, or the coverage of a 95% interval.
    min_calibration_rows: int = 100
    # Held-out predictions from neighbours then take a small part of the fit's time.
    calibration_fraction: float = 1 / 3
    # Fewer such predictions make the splines noisy, and more no longer change them.
    calibration_rows: tuple[int, int] = (3000, 10_000)
    # The kernel values that those predictions may take, under a second's work.
    max_calibration_values: float = 1.5e8
    # Groups are held out in this many parts. Each part is a conditioning on the other rows.
    group_folds: int = 4
    # Noise variances that differ less across the inputs hardly change the posterior.
    min_noise_ratio: float = 8.0
    # A logistic regression's time grows as the square of its columns.
    max_logistic_columns: int = 100

    # The target's transform
    # Fewer rows cannot show skew.
    min_transform_rows: int = 20
    # A target that stays more standard deviations above zero shows no bound there.
    max_stds_from_zero: float = 3.0
    # Targets are shifted up to this fraction of their mean, so that a logarithm of zero is finite.
    min_shifted_target: float = 0.1
    # A point mass is no density. In full its Jacobian widens intervals; at 0, ties hide the noise.
    point_mass_weight: float = 0.5
    # Weights are counts only if targets are discrete: this fraction of pairs of rows tie.
    min_tie_fraction: float = 0.01
    # They must also be of replicates: this fraction of distinct rows repeat another's inputs.
    min_replicate_fraction: float = 0.1

    # Monotone means
    # The constrained and the other inputs that may interact. The basis grows as their product.
    interacting_inputs: tuple[int, int] = (6, 8)

    # Several outputs
    # A joint GP's time grows as the cube of its outputs.
    max_stacked_outputs: int = 8
    # Its correlations need more steps, which are cheap on few rows: steps times rows.
    joint_row_steps: int = 30_000
    # The p-value below which errors are correlated, or missing values depend on the inputs.
    significance: float = 0.01
    # Components pay if the outputs' effective rank is under this fraction of unrelated outputs'.
    max_rank_fraction: float = 0.4
    # Each component is a whole fit.
    max_components: int = 30

    # A given kernel
    # On fewer rows, Exact is as quick as StateSpace, and needs no compiling.
    min_state_space_rows: int = 500
    # A Kalman filter's time grows as the square of its states.
    max_state_space_waves: int = 100
    # On fewer rows, the time of an exact objective is mostly overhead.
    min_pilot_rows: int = 90
    # One kernel's neighbours screen distant rows less than the default's do, so Exact goes further.
    max_given_exact_rows: int = 6000
    # Each step of exact learning is cubic, and these rows settle a few parameters.
    exact_learning_rows: int = 2000
    # Rows that Vecchia's last stage scores, at the density of the whole table.
    vecchia_learning_rows: int = 20_000
    # Inducing points for a pilot; for SVGP or a second stage; and the most that a step affords.
    sparse_point_counts: tuple[int, int, int] = (100, 300, 1400)
    # On more columns, a network kernel is too slow for Vecchia's stages, and is learned by Exact.
    max_network_columns: int = 32
