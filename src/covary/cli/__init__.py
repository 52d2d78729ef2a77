"""The command line's arguments. Each command imports its work only when it runs."""

from pathlib import Path
from typing import Any

import click

import covary
from covary.cli import options as shared
from covary.core.formatting import escape_control_characters
lazy from covary.cli.demonstration import run_demo
lazy from covary.cli.fitting import run_fit
lazy from covary.cli.forecasting import run_forecast
lazy from covary.cli.mapping import run_map
lazy from covary.cli.predicting import run_predict
lazy from covary.cli.suggesting import run_suggest


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Turn what a user can put right into one line and a non-zero exit."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except click.UsageError as error:
            error.ctx = None  # Without it, click prints the message alone.
            raise
        except (ValueError, OSError, MemoryError, OverflowError) as error:
            raise click.ClickException(
                escape_control_characters(" ".join(str(error).split()))
            ) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(covary.__version__, prog_name="covary")
def main() -> None:
    """Predictions with honest error bars, from Gaussian processes.

    \b
    covary fit train.csv --target price -o price.covary --report price.html
    covary predict price.covary new.csv -o predicted.csv
    covary forecast sales.csv --time month --target units --horizon 12
    covary suggest runs.csv --target yield --space space.toml --goal max -n 4
    """


@main.command()
@click.argument("data", type=shared.INPUT)
@click.option(
    "--target", required=True, metavar="COL", help="The column to predict, or several: A,B."
)
@click.option(
    "-o", "--output", required=True, type=shared.OUTPUT, metavar="MODEL", help="The model file."
)
@click.option("--features", metavar="A,B", help="The input columns; by default all the others.")
@click.option("--date", metavar="Y,M,D", help="Columns that together are one date or time.")
@click.option(
    "--method",
    default="auto",
    metavar="NAME",
    help="auto, exact, sparse, svgp, vecchia or statespace.",
)
@click.option("--inducing", type=click.IntRange(min=1), metavar="M", help="Inducing points.")
@click.option(
    "--likelihood",
    metavar="NAME",
    help="gaussian, student_t, poisson, negative_binomial, binomial, bernoulli, multiclass or "
    "ordinal. By default, a target of words or of two values is classified, and any other is "
    "gaussian.",
)
@click.option(
    "--transform",
    type=click.Choice(["auto", "none", "log"]),
    help="Of a numeric target. By default a power is learned.",
)
@click.option(
    "--bounds",
    metavar="LOW,HIGH",
    help="Hard bounds of a numeric target, such as 0,100 or 0,none; or none. By default they "
    "are inferred.",
)
@click.option(
    "--monotonic",
    metavar="A:+,B:-",
    help="Columns with which the prediction may only rise (+), or only fall (-).",
)
@click.option(
    "--order", metavar="A,B,C", help="The target's classes from the least, for an ordinal fit."
)
@click.option(
    "--coordinates",
    metavar="A,B",
    help="Two columns that are one place, such as x,y; or none. By default, any named as "
    "longitude and latitude.",
)
@click.option(
    "--outputs",
    type=click.Choice(["auto", "independent", "correlated"]),
    help="Whether several targets inform each other.",
)
@click.option("--y-std", metavar="COL", help="A column of each row's known error.")
@click.option("--weight", metavar="COL", help="A column of sampling weights, on any scale.")
@click.option("--exposure", metavar="COL", help="A column of the units that each target totals.")
@click.option(
    "--censored",
    metavar="COL",
    help="A column that is 0 where the target was observed, 1 where its value is higher, and -1 "
    "where it is lower. Cells such as >100 need none.",
)
@click.option(
    "--groups",
    metavar="A,B",
    help="Columns that name each row's patient and hospital, say, to predict new ones.",
)
@click.option(
    "--test", type=shared.INPUT, metavar="DATA", help="Held-out rows to score the model on."
)
@shared.report
@click.option(
    "--stream", is_flag=True, help="Read in blocks, even if the rows would fit in memory."
)
@click.option("--scheduler", metavar="ADDRESS", help="A Dask cluster that sees the same files.")
@click.option("--checkpoint", type=shared.OUTPUT, help="Record progress here, or resume from it.")
@click.option(
    "--time-limit", type=float, metavar="S", help="Stop learning after this many seconds."
)
@shared.device
@shared.as_json
@shared.reads_tables
def fit(**options: Any) -> None:
    """Fit a model to DATA: a CSV, TSV, Parquet or xlsx file, a folder of them, or - for stdin.

    Ctrl-C keeps the best model so far.

    \b
    covary fit houses.xlsx --target price -o price.covary --report price.html
    covary fit flights.parquet --target delay --test held_out.parquet -o flights.covary
    """
    run_fit(**options)


@main.command()
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("data", type=shared.INPUT)
@shared.table_output
@click.option("--level", type=float, metavar="P", help="The interval's level; by default 0.95.")
@click.option("--quantiles", type=shared.numbers, metavar="0.1,0.9", help="Add these quantiles.")
@click.option("--above", type=float, metavar="X", help="Add the probability of exceeding X.")
@click.option("--exposure", metavar="COL", help="A column or a number; by default, as in the fit.")
@click.option("--explain", is_flag=True, help="Add each column's contribution to the prediction.")
@shared.device
@shared.as_json
@shared.reads_tables
def predict(**options: Any) -> None:
    """Add mean, std, and a 95% interval's lower and upper ends to the rows of DATA.

    A classifier adds the label, and each class's probability. In outside_range are the columns
    in which a row lies beyond the training rows.

    \b
    covary predict flights.covary tomorrow.csv -o predicted.csv
    """
    run_predict(**options)


@main.command("map")
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    required=True,
    type=shared.OUTPUT,
    metavar="FILE",
    help="A table (.csv, .tsv, .xlsx, .parquet) or a picture (.png, .svg, .pdf).",
)
@click.option(
    "--cells",
    type=int,
    default=250,
    metavar="N",
    help="Cells along the longer side; 250 by default.",
)
@click.option(
    "--draws",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Add maps drawn from the posterior.",
)
@click.option(
    "--level", type=float, default=0.95, metavar="P", help="The bounds' level; 0.95 by default."
)
def map_(**options: Any) -> None:
    """Write the mean, its bounds and draws on a grid, from a MODEL that has coordinates.

    \b
    covary map rain.covary -o rain.png --draws 3
    """
    run_map(**options)


@main.command()
@click.argument("data", type=shared.INPUT)
@click.option(
    "--time",
    required=True,
    metavar="COL",
    help="The column of dates or numbers, or a date's parts: Y,M,D.",
)
@click.option("--target", required=True, metavar="COL", help="The column to forecast.")
@click.option(
    "--horizon", required=True, type=click.IntRange(min=1), metavar="N", help="Steps ahead."
)
@click.option("--by", metavar="COL", help="The column that names each row's series.")
@click.option(
    "--covariates",
    metavar="A,B",
    help="Columns that are also known for the future: give it as last rows with an empty target.",
)
@click.option("--holidays", metavar="US", help="A country's ISO code, or a region's, as DE-BY.")
@click.option(
    "--likelihood",
    type=click.Choice(["auto", "gaussian"]),
    default="auto",
    help="gaussian lets a series that has never been negative become so.",
)
@shared.table_output
@click.option(
    "--period",
    "periods",
    type=float,
    multiple=True,
    help="A season's length: in steps for dates (12 months), else in the time's units. Repeatable.",
)
@click.option("--log/--no-log", default=None, help="Model the logarithm; by default, as it helps.")
@click.option("--fill-gaps", is_flag=True, help="Also predict the times that the series skips.")
@click.option("--components", is_flag=True, help="Add the trend, each season, and their bands.")
@click.option("--backtest/--no-backtest", default=True, help="Compare with naive forecasts.")
@shared.report
@shared.as_json
@shared.reads_tables
def forecast(**options: Any) -> None:
    """Forecast a dated series or many, with 95% intervals.

    \b
    covary forecast sales.csv --time month --target units --horizon 12 --report sales.html
    """
    run_forecast(**options)


@main.command()
@click.argument("data", type=shared.INPUT)
@click.option(
    "--target", required=True, metavar="A,B", help="Results; empty if under way, or `failed`."
)
@click.option(
    "--space", type=shared.INPUT, metavar="FILE.toml", help="The variables and their ranges."
)
@click.option(
    "--pool", type=shared.INPUT, metavar="DATA", help="Candidate rows, in place of a space."
)
@click.option(
    "--goal",
    required=True,
    metavar="max,min",
    help="For each target: min, max, or a value to aim at. Or explore.",
)
@click.option(
    "--constraint",
    "constraints",
    multiple=True,
    metavar='"a + b <= 9"',
    help="On variables, or a limit on a measured column. Repeatable.",
)
@click.option("--y-std", metavar="A,B", help="For each target, a column of known errors.")
@click.option("-n", "count", type=click.IntRange(min=1), default=1, help="How many runs.")
@shared.table_output
@click.option(
    "--strategy",
    default="auto",
    metavar="NAME",
    help="To explore: variance or uncertainty. Otherwise: improvement or thompson.",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, help="For another design.")
@click.option("--plot", type=shared.OUTPUT, metavar="FILE.png", help="Draw the campaign so far.")
@shared.as_json
@shared.reads_tables
def suggest(**options: Any) -> None:
    """Choose the next experiments, from the runs so far in DATA (at first, just a header).

    \b
    A space file has a line for each variable:
      temperature = { min = 20, max = 90, step = 5 }
      dose = { min = 0.01, max = 10, log = true }
      solvent = ["water", "ethanol"]

    \b
    covary suggest runs.csv --target yield --space space.toml --goal max -n 4
    """
    run_suggest(**options)


@main.command()
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="covary-demo",
    show_default=True,
    help="The folder for the model, its report and a picture.",
)
def demo(**options: Any) -> None:
    """Learn the arrival delay of 327,000 flights that left New York in 2013."""
    run_demo(**options)
