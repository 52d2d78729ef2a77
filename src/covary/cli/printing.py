"""What commands print about a model: text, or JSON."""

import json
from collections.abc import Sequence
from typing import Any

from covary.core.formatting import escape_control_characters
from covary.inspection import tables
from covary.inspection.validation import Validation
from covary.inspection.verdict import Verdict, summary_after


def table_lines(table: tables.Table) -> list[str]:
    return [f"{name:<18}" + "".join(f"{cell:>19}" for cell in row) for name, *row in table]


def as_text(model: Any, validations: Sequence[Validation], verdicts: Sequence[Verdict]) -> str:
    lines = []
    for i, held in enumerate(validations[0].held if validations else ()):
        lines += [
            str(verdicts[i]),
            "",
            f"Scores for {model.target_names_[i]} ({validations[0].how})",
        ]
        lines += [*table_lines(tables.score_table(held.scores)), ""]
        if validations[1:] and len(held.y):
            lines += [*table_lines(tables.question_table(validations, i)), ""]
        if verdicts[i].signal:
            caption, table = tables.detail(held)
            lines += [caption, *table_lines(table), ""]
    return escape_control_characters(
        "\n".join([*lines, summary_after(model, verdicts if validations else ())])
    )


def as_json(model: Any, validations: Sequence[Validation], verdicts: Sequence[Verdict]) -> str:
    """With several targets, each value that is a target's own becomes a list."""
    targets = model.target_names_

    def by_target(values: Sequence[Any]) -> Any:
        values = values or [None] * len(targets)
        return values if len(targets) > 1 else values[0]

    columns = zip(model.columns_, model.feature_importances_, model.relevances_, strict=True)
    record = {
        "task": "classification" if hasattr(model, "classes_") else "regression",
        "target": by_target(targets),
        "rows": model.n_rows_,
        "method": model.method_,
        "kernel": model.kernel_,
        "likelihood": model.likelihood_,
        "log_marginal_likelihood": model.log_marginal_likelihood_,
        "notes": model.notes_,
        "test": by_target([held.scores for own in validations[:1] for held in own.held]),
        "tested_on": validations[0].how if validations else None,
        "further_tests": {
            own.question: by_target([held.scores for held in own.held]) for own in validations[1:]
        },
        "verdict": by_target(list(map(str, verdicts)) if validations else []),
        "columns": [
            {"name": column.name, "kind": column.kind, "importance": share, "relevance": relevance}
            for column, share, relevance in sorted(columns, key=lambda column: -column[1])
        ],
    }
    return json.dumps(record, indent=2, default=repr)
