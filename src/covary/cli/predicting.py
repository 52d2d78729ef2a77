"""`covary predict`."""

from pathlib import Path
from typing import Any

from covary.cli.outputs import deliver, tell, telling_warnings
from covary.estimators.file_predictions import iter_prediction_blocks
from covary.io.schema import Reading
from covary.io.writing import check_outputs, check_writable
from covary.persistence import load


def run_predict(
    model: Path,
    data: Path,
    output: Path | None,
    device: str,
    as_json: bool,
    reading: Reading,
    explain: bool,
    **asked: Any,
) -> None:
    if output:
        check_writable(output)
        check_outputs([output], [model, data])
    estimator = load(model)
    if not hasattr(estimator, "predict_columns"):
        raise ValueError(f"{model} holds a {type(estimator).__name__}; open it with covary.load")
    asked = {name: value for name, value in asked.items() if value is not None}
    if asked and hasattr(estimator, "classes_"):
        raise ValueError(f"--{next(iter(asked))} goes with a numeric target, not with a classifier")
    if not hasattr(estimator, "feature_names_in_"):
        tell("The model was fitted without column names; taking columns in order.")
    estimator.set_params(device=device)

    with telling_warnings():
        deliver(
            iter_prediction_blocks(
                estimator, data, reading, output, tell, explain=explain, count_outside=True, **asked
            ),
            output,
            as_json,
        )
