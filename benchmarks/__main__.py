"""Run all benchmarks, or those named, and print their tables as Markdown."""

import sys

from benchmarks import (
    big_fits,
    campaigns,
    explanations,
    forecasts,
    goals,
    labels_and_counts,
    networks,
    observations,
    ordinary_tables,
    reliability,
    small_fits,
    spatial,
    steps,
    streams,
    tables,
    wide,
)

BENCHMARKS = {
    function.__name__: function
    for function in (
        ordinary_tables.ordinary_tables,
        big_fits.default_fit,
        big_fits.growth,
        big_fits.against_gpboost,
        big_fits.svgp_flights,
        small_fits.exact_fit,
        small_fits.prediction,
        steps.exact_gradient,
        steps.svgp_step,
        steps.step_against_rows,
        steps.data_pass,
        labels_and_counts.classification,
        labels_and_counts.small_classification,
        labels_and_counts.outliers_and_counts,
        observations.survival,
        observations.rare_classes,
        observations.claim_amounts,
        tables.raw_tables,
        tables.reading,
        networks.digits,
        networks.network_matrix,
        streams.hundred_million,
        streams.dask_fits,
        streams.streamed_default,
        spatial.kriging,
        spatial.conditional_draws,
        spatial.cokriging,
        spatial.simulators,
        spatial.claims,
        explanations.contributions,
        explanations.sobol_indices,
        explanations.verdicts_on_noise,
        explanations.report_time,
        campaigns.optimisation,
        campaigns.exploration,
        campaigns.coverage,
        goals.goals_and_limits,
        goals.tuning,
        forecasts.rolling_forecasts,
        forecasts.competitions,
        forecasts.many_series,
        forecasts.covariates,
        forecasts.share_price,
        forecasts.state_space,
        wide.kernel_matrices,
        wide.kernel_fits,
        wide.small_defaults,
        wide.fitted_models,
        wide.small_classifiers,
        wide.tenfold,
        wide.commands,
        reliability.random_problems,
        reliability.untidy_problems,
        reliability.known_gps,
    )
}

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"no benchmark is named {', '.join(unknown)}; there are {', '.join(BENCHMARKS)}")
for name in sys.argv[1:] or BENCHMARKS:
    BENCHMARKS[name]()
