"""The default model on a stream or a very long table, learned from dense clusters of its rows."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
lazy from scipy.spatial.distance import cdist

from covary.auto.config import FitConfig
from covary.auto.default import (
    build_batches,
    condition_default,
    fit_effects,
    learn_effects,
    select_initial_lengthscale,
)
from covary.auto.default_model import DefaultModel
from covary.auto.plan import FitPlan
from covary.auto.thresholds import Thresholds
from covary.auto.weights import merge_copies
from covary.compute import Array
from covary.compute.dispatch import activate_namespace
from covary.compute.threads import map_parallel, map_row_blocks
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.vecchia.regions import SearchSpace
from covary.training.batches import compute_balanced_probabilities
from covary.training.context import FitContext
from covary.training.problem import Problem
from covary.training.regions import add_to_regions, create_regions
from covary.training.result import FitResult
from covary.training.stochastic import NormalPosterior
lazy from covary.compute.tiled_tree import TiledTree, convert_points

_RADIUS_RANK = 25  # Sampled rows in a cluster, which set its size to about a fifth.


class LearningRows(NamedTuple):
    """Clusters at a stream's density, with uniform rows between them.

    `cores` are the clusters' innermost rows. `pool` adds uniform rows to those, and is what batches
    are drawn from. `table` has the whole clusters, so that it holds most rows' true neighbours.
    """

    cores: Dataset
    pool: Dataset
    table: Dataset


def sample_learning_rows(
    gp: GP, stream: Dataset, centre_inputs: Array, thresholds: Thresholds, context: FitContext
) -> LearningRows:
    """Read the stream once. A uniform sample cannot tell detail below its spacing from noise."""
    space, rng = SearchSpace.from_inputs(gp.kernel, stream.X), context.rng
    scales, count = space.estimate_scales(stream.X), len(centre_inputs)
    cluster_rows = min(thresholds.cluster_rows, len(stream.X) / (2 * count))

    def compute_points(X: Array) -> Array:
        return np.asarray(space.compute_points(X) / scales)

    # Each radius is the distance to the sampled row at index `rank`, in order of distance.
    sample_size = int(_RADIUS_RANK * len(stream) / cluster_rows)
    sample = stream.sample(max(sample_size, thresholds.pool_rows // 2), rng)
    rank, points = math.ceil(cluster_rows * len(sample) / len(stream)), compute_points(sample.X)
    centres = compute_points(centre_inputs)

    def find_radius(centre: Array) -> float:
        distances = cdist(centre[None], points, "sqeuclidean")[0]
        return float(np.partition(distances, rank)[rank]) + 1e-100

    radii = np.array(map_parallel(find_radius, list(centres)))
    tree = TiledTree.from_points(convert_points(centres, "float32"))

    def compute_relative_distances(X: Array) -> Array:
        """Return the squared distance to the nearest centre, over that centre's squared radius."""

        def compute_block(rows: slice) -> Array:
            distances, nearest = tree.query_neighbours(compute_points(X[rows]), 1, 0.0)
            return np.asarray(distances / radii[nearest])[:, 0]

        return map_row_blocks(compute_block, len(X))

    is_inside = compute_relative_distances(sample.X) < 1
    # Equal inputs, or too coarse a sample, put more rows in the clusters. These are thinned.
    kept_fraction = (
        2 * cluster_rows * count / (max(1, int(is_inside.sum())) * len(stream) / len(sample))
    )

    def select_rows(block: Dataset) -> tuple[Dataset, Array]:
        distances = compute_relative_distances(block.X)
        indices = np.flatnonzero(distances < 1)
        indices = indices[np.random.default_rng(len(indices)).random(len(indices)) < kept_fraction]
        return block[indices], distances[indices]

    blocks, distances = zip(*stream.map_blocks(select_rows, context.progress), strict=True)
    clusters = Dataset.from_blocks(blocks)
    uniform = sample[np.flatnonzero(~is_inside)].sample(thresholds.pool_rows // 2, rng)
    core_count = min(thresholds.pool_rows - len(uniform), len(clusters))
    cores = clusters[
        np.sort(np.argpartition(np.concatenate(distances), core_count - 1)[:core_count])
    ]
    return LearningRows(cores, cores.concatenate_rows(uniform), clusters.concatenate_rows(uniform))


@activate_namespace(None)
def _learn_on_clusters(
    problem: Problem, plan: FitPlan, sample: Dataset, stream: Dataset, config: FitConfig
) -> tuple[Problem, DefaultModel, NormalPosterior]:
    """A pilot on the sample gives the metric in which clusters are found."""
    context, thresholds = problem.context, config.thresholds
    build = partial(
        build_batches,
        context=context,
        thresholds=thresholds,
        has_labels=config.has_labels,
        pair_count=plan.pair_count,
    )
    pilot = DefaultModel(problem, thresholds)
    effects = fit_effects(pilot, build(sample), context, plan.step_count // 2)
    with context.stop.run_optional():
        if problem.is_learning:
            probabilities = compute_balanced_probabilities(sample.y) if config.has_labels else None
            centres = context.rng.choice(len(sample), thresholds.cluster_count, p=probabilities)
            gp = pilot.build_gp(effects.mean)
            rows = sample_learning_rows(gp, stream, sample.X[centres], thresholds, context)
            cores, pool, table = (
                merge_copies(config, part, replace(context, notes=[])).data for part in rows
            )
            del rows
            restarted = select_initial_lengthscale(problem, build(cores), thresholds, len(stream))
            if problem.is_learning:
                return restarted, *learn_effects(restarted, plan, build(pool), table, config)
    return problem, pilot, replace(effects, is_finished=False)


def fit_default_on_clusters(
    problem: Problem,
    plan: FitPlan,
    data: Dataset,
    stream: Dataset | None,
    config: FitConfig,
    *,
    counts_copies: bool,
) -> FitResult:
    """`data` is the problem's rows in the target's units: all of them, or a sample of `stream`.

    Without `counts_copies`, equal rows are one observation. After Ctrl-C, only `data` is kept.
    """
    problem, model, effects = _learn_on_clusters(problem, plan, data, stream or data, config)
    context, gp, regions = problem.context, model.build_gp(effects.mean), None
    with context.stop.run_optional():
        if stream and not context.stop.interrupted:
            rows = stream.map_rows(gp.standardize_data)
            regions = add_to_regions(
                create_regions(gp, rows),
                gp,
                rows,
                counts_copies=counts_copies,
                progress=context.progress,
            )
    return condition_default(problem, plan, data, model, effects, regions)
