"""Corrections to a posterior's predictions, fitted from one pass of held-out predictions."""

from dataclasses import dataclass

from covary.calibration.conformal import Conformal
from covary.calibration.drift import TrainingPeriod
from covary.calibration.label_link import LabelLink
from covary.calibration.point_masses import PointMasses
from covary.calibration.shape import ResidualShape
from covary.calibration.variance import NEAR_FRACTION, VarianceCalibrator
from covary.compute import Array


@dataclass(frozen=True)
class Calibration:
    """A part that is None changes nothing.

    Attributes
    ----------
    variance : a factor on the predictive variance.
    mean_shift : knots in the posterior mean, and what is added at each to undo a bias.
    link : for a regression on class labels, the map from its predictions to probabilities.
    shape : the skew and the tails of a numeric target's residuals.
    masses : the probabilities of lying exactly at a bound.
    mean_range : of the held-out predictions. An inferred bound gives way only outside it.
    near_ratio : the greatest ratio of posterior to prior variance at which no part fades.
    class_weights : multipliers of the classes' probabilities.
    period : of the rows, if they have a time. Beyond it the residuals' tails get heavier.
    conformal : from unseen rows. It replaces `shape`, and adjusts `masses`.
    rescaling : from unseen rows, the coefficients of `rescale_probabilities`.
    """

    variance: VarianceCalibrator | None = None
    mean_shift: Array | None = None
    link: LabelLink | None = None
    shape: ResidualShape | None = None
    masses: PointMasses | None = None
    mean_range: Array | None = None
    near_ratio: float = 1 - NEAR_FRACTION
    class_weights: Array | None = None
    period: TrainingPeriod | None = None
    conformal: Conformal | None = None
    rescaling: Array | None = None

    @property
    def needs_nearness(self) -> bool:
        """Whether a part fades away from the training rows."""
        return bool(self.variance or self.link)
