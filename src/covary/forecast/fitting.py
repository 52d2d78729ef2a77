"""Fitting the default model to one series: its scales, its glitches and shifts, its parameters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from covary.compute import Array
from covary.core.dataset import ProgressCallback
from covary.core.target_transform import TargetTransform
from covary.forecast.average import NEAR_ROWS, Average, Observed
from covary.forecast.design import TREND_PARAMETERS, Design
from covary.forecast.learning import drawn
from covary.forecast.points import Points
from covary.forecast.seasons import closed_phases
from covary.training.stages import thin_series

_LOG_PRIORS = {1.0: 0.0, 0.5: -0.5, 0.0: -1.0}  # Of each Box-Cox power.
_REACH = 1.5  # Past this many times the extremes so far, a transform goes on in a straight line.
_OFTEN_ZERO = 0.1
_FEWEST_LEARNING_ROWS, _MOST_LEARNING_ROWS = 300, 3500
# In robust standard deviations: how far a glitch or a shift stands out; and a rise in the last row.
_STANDS_OUT, _LAST_RISE = 6.0, 12.0
_SHARE_OF_MISFIT, _RECENT_ROWS, _FEWEST_ROWS_FOR_EVENTS, _PASSES = 0.1, 12, 12, 3
_MOST_EVENTS = 12  # What happens oftener than this is part of the series.


class Choices(NamedTuple):
    """`log` and `floored` are the user's. `centre` is the prior mean of the trend's parameters."""

    log: bool | str
    floored: bool
    closed_period: float
    centre: Array | float = 0.0


def _transforms(y: Array, choices: Choices, often_zero: bool) -> list[TargetTransform]:
    if y.min() < 0 or y.max() == 0:
        return [
            TargetTransform(
                fixed_point=float(np.median(y)),
                lower_bound=0 if y.min() == 0 and choices.floored else -np.inf,
            )
        ]
    positive, powers = y[y > 0], [0.0] if choices.log is True else [1.0]
    if choices.log == "auto" and not often_zero and 1.2 * y.min() < y.max():
        powers = list(_LOG_PRIORS)
    middle, floor = float(np.exp(np.log(positive).mean())), 0 if choices.floored else -np.inf
    # Where the user has asked for the logarithm, growth may go on for longer.
    reach = _REACH if choices.log == "auto" else 1e3
    return [
        TargetTransform(p, middle, 0, positive.min() / reach, y.max() * reach, floor)
        for p in powers
    ]


def fit_average(
    points: Points,
    y: Array,
    designed: Callable[[Array], Design],
    choices: Choices,
    progress: ProgressCallback,
) -> Average:
    """`designed` takes the places of the sound rows. Each pass may find glitches and shifts."""
    closed = closed_phases(points.x, y, choices.closed_period) if choices.floored else np.empty(0)
    is_open = ~np.isin(points.x.round() % choices.closed_period, closed)
    often_zero = bool(
        choices.floored and y.min() == 0 < y.max() and np.mean(y[is_open] == 0) > _OFTEN_ZERO
    )
    glitches = shifts = np.zeros(len(y), dtype=bool)
    for step in range(_PASSES):
        used = np.flatnonzero(is_open & ~glitches)
        transforms = _transforms(y[used], choices, often_zero)
        observed = Observed(
            points,
            y,
            designed(used),
            transforms,
            glitches,
            shifts,
            closed,
            choices.closed_period,
            often_zero,
        )
        average = _learned(observed, choices.centre, progress)
        if often_zero or len(used) < _FEWEST_ROWS_FOR_EVENTS or step == _PASSES - 1:
            break
        more_glitches, more_shifts = _events(average)
        if not (more_glitches.any() or more_shifts.any()):
            break
        glitches, shifts = glitches | more_glitches, shifts | more_shifts
    return average


def _learned(
    observed: Observed, trend_centre: Array | float, progress: ProgressCallback
) -> Average:
    """A long series is thinned. That is quicker, and it also keeps what happens from one step to
    the next from outweighing what matters to a forecast."""
    design, index = observed.design, observed.used[-NEAR_ROWS:]
    size = int(np.clip(len(index) / 3, _FEWEST_LEARNING_ROWS, _MOST_LEARNING_ROWS))
    index = index[thin_series(len(index), size, np.random.default_rng(0))]
    y, transforms, centre = observed.y[index], observed.transforms, np.zeros(design.n_parameters)
    centre[:TREND_PARAMETERS] = trend_centre
    draws = drawn(
        design,
        observed.rows(index),
        observed.prior_means,
        np.log(np.column_stack([transform.compute_derivative(y) for transform in transforms])),
        np.array([_LOG_PRIORS[transform.power] for transform in transforms]),
        centre,
        max(1e-6 * np.ptp(y), 1e-9 * np.abs(y).max(), 1e-100) ** 2,
        progress,
    )
    return Average(observed, *draws)


def _standing_out(scores: Array) -> Array:
    """In standard deviations as quantiles show them. High ones allow for ties and heavy tails."""
    shares = np.array([0.5, 0.85, max(0.85, 1 - _MOST_EVENTS / len(scores))])
    spread = np.quantile(np.abs(scores), shares) / special.ndtri((1 + shares) / 2)
    return np.asarray(scores / (spread.max() + 1e-300))


def _events(average: Average) -> tuple[Array, Array]:
    """Return the rows that the likeliest member finds to be glitches, and to start a new level.

    An old one counts only if it makes up much of the misfit. The last row could be either: there, a
    fall is taken for an unfinished period, and a rise must be larger to be taken for a glitch.
    """
    observed, place = average.observed, average.scale[0]
    index, member = observed.used[-NEAR_ROWS:], observed.design.ensemble(average.z[:1])
    rows = observed.rows(index)
    rows = rows._replace(y=rows.y[:, [place]])
    found = member.smooth_rows(rows, member.build_initial_state(observed.prior_means[[place]]))
    errors = rows.y[:, 0] - found.mean[0, :, 0]
    alone = errors / np.sqrt(found.variance[0] + member.noise)
    lasting = found.jump[0, :, 0] / np.sqrt(found.jump_variance[0])
    glitches, shifts = np.zeros((2, len(observed.y)), dtype=bool)
    if np.abs(errors).max() <= 1e-5 * np.ptp(rows.y) or np.mean(np.diff(rows.y[:, 0]) == 0) > 0.8:
        return glitches, shifts
    lasting[[0, 1, -1]] = 0
    # Which explains more is judged in the same units; whether that is a lot, against its own kind.
    is_shift, best = np.abs(lasting) > np.abs(alone), np.maximum(np.abs(lasting), np.abs(alone))
    size = np.where(is_shift, _standing_out(lasting), _standing_out(alone))
    matters = (size**2 > _SHARE_OF_MISFIT * len(index)) | (
        np.arange(len(index)) >= len(index) - _RECENT_ROWS
    )
    stands_out = matters & (np.abs(size) > _STANDS_OUT) & (best > 0.6 * best.max())
    stands_out[-1] &= size[-1] < 0 or size[-1] > _LAST_RISE
    x = observed.points.x[index]
    # What came a season before or after is part of it.
    for i in np.flatnonzero(stands_out).tolist():
        for season in observed.design.seasons:
            again = np.abs(np.abs(x - x[i]) - season.period) < 0.5 + season.period / 100
            stands_out[i] &= not np.any(size[again] / size[i] > 0.5)
    taken: list[int] = []
    for i in sorted(np.flatnonzero(stands_out).tolist(), key=lambda i: -best[i]):
        if all(abs(i - other) > 2 for other in taken):
            (shifts if is_shift[i] else glitches)[index[i]] = True
            taken.append(i)
    return glitches, shifts
