"""Rewriting the headers of older formats as the current one. No other code knows of them.

Formats 1 and 2 named each object by its Python class, and each field by its attribute. Format 4
added fields, whose defaults suit format 3. Format 5 groups a fitted GP's calibration in a record,
and has one record for every kind of outputs. Format 6 added fields, whose defaults suit format 5.
"""

import math
from typing import Any

import numpy as np

from covary.compute import Array

Node = dict[str, Any]

_TAGS = {
    "GPRegressor": "regressor",
    "GPClassifier": "classifier",
    "Forecaster": "forecaster",
    "Surface": "fitted_gp",
    "Model": "gp",
    "UserMean": "user_mean",
    "Unevenness": "noise_factor",
    "LabelLink": "label_link",
    "Rows": "dataset",
    "ExactPosterior": "exact_posterior",
    "StateSpacePosterior": "state_space_posterior",
    "VecchiaPosterior": "vecchia_posterior",
    "InducingPosterior": "inducing_posterior",
    "Belief": "natural_parameters",
    "StateSpace": "state_space",
    "RationalQuadratic": "rational_quadratic",
    "RandomWalk": "random_walk",
    "StudentT": "student_t",
    "NegativeBinomial": "negative_binomial",
    "Multiclass": "softmax",
}  # Any other class's tag is its name in lower case.
_STATE_KEYS = {
    "n_features_in_": "n_features",
    "feature_names_in_": "feature_names",
    "_surfaces": "gps",
    "_left_out": "notes",
}  # Any other attribute's key is its name without the outer underscores.
_IMPUTED_ROWS = 16


def migrate_header(header: Node, arrays: dict[str, Array]) -> Node:
    """Return a header of the current format."""
    version = header["format"]
    if version < 3:
        header = _convert_to_format_3(header, arrays)
    if version < 5:
        _convert_to_format_5(header["model"])
    return header


def _convert_to_format_5(node: Any) -> None:
    match node:
        case {"tag": "fitted_gp", "fields": fields}:
            keys = {"variance": "noise_factor", "mean_shift": "mean_shift", "link": "link"}
            parts = {new: fields.pop(old, None) for new, old in keys.items()}
            fields["calibration"] = {"tag": "calibration", "fields": parts}
        case {"tag": "stacked" | "low_rank" as tag, "fields": fields}:
            node["tag"], fields["is_joint"] = "outputs", tag == "stacked"
            _convert_to_format_5(fields)
        case dict() | list():
            for child in node.values() if isinstance(node, dict) else node:
                _convert_to_format_5(child)


def _convert_to_format_3(header: Node, arrays: dict[str, Array]) -> Node:
    """Return a format 3 header. Arrays that it needs are added to `arrays`."""
    if header["format"] == 1:
        _add_encoding(header["state"]["fields"], arrays)
    state = _converted(header["state"])["dict"]
    if header["estimator"] == "GPRegressor":
        state["exposure_name"] = None
    if header["estimator"] == "Forecaster":
        state = _forecaster(state, has_kernel=header["settings"]["fields"]["kernel"] is not None)
    if "_link" in state:
        state["_surfaces"][0]["fields"]["link"] = state.pop("_link")
    model = {
        "tag": _TAGS[header["estimator"]],
        "fields": _converted(header["settings"])["dict"],
        "state": {_STATE_KEYS.get(name, name.strip("_")): node for name, node in state.items()},
    }
    return {"model": model}


def _forecaster(state: Node, *, has_kernel: bool) -> Node:
    """It had one series, and one GP. Three of its default's parts made up the trend."""
    structure = state["_learned"]["fields"]
    numeric = state["calendar_"]["fields"]["kind"] == "number"
    owners = [
        "trend" if n in ("level", "start", "slope") else n for n in structure["parts"]["dict"]
    ]
    model = {"owners": owners, "log": structure["log"], "fitted": state["_surface"]}
    series = {"calendar": state["calendar_"], "times": state["times_"], "y": state["y_"]}
    series |= {"model": {"tag": "single_gp", "fields": model}, "own_axis": has_kernel and numeric}
    return {
        "series": {"dict": {"": {"tag": "series", "fields": series}}},
        "by": None,
        "encoding": None,
        "spelling": {"tag": "spelling", "fields": {"kind": "number" if numeric else "time"}},
        "notes": [],
        "failed": {"dict": {}},
    }


def _add_encoding(state: Node, arrays: dict[str, Array]) -> None:
    """Format 1 took only full columns of numbers. Usual values come from the posterior's points."""
    posterior = state["_surfaces"][0]["fields"]["solution"]["fields"]["posterior"]["fields"]
    X = arrays[(posterior.get("Z") or posterior["rows"]["fields"]["X"])["array"]]
    usual = np.quantile(X, (np.arange(_IMPUTED_ROWS) + 0.5) / _IMPUTED_ROWS, axis=0)
    arrays["imputed"] = np.random.default_rng(0).permuted(usual, axis=0)
    for surface in state["_surfaces"]:
        surface["fields"]["stand_ins"] = {"array": "imputed"}
    names = state.get("feature_names_in_", {}).get("objects", [f"x{i}" for i in range(X.shape[1])])
    columns = [
        {"class": "Measured", "fields": {"name": name, "kind": "number", "fill": fill}}
        for name, fill in zip(names, X.mean(axis=0).tolist(), strict=True)
    ]
    state["_encoding"] = {"class": "Encoding", "fields": {"columns": columns}}
    state["_left_out"] = []
    state.setdefault("target_names_", ["y0"])


def _converted(node: Any) -> Any:
    match node:
        case list():
            return list(map(_converted, node))
        case {"tuple": items}:
            return {"tuple": _converted(items)}
        case {"class": name, "fields": old}:
            fields = {key: _converted(value) for key, value in old.items()}
            if name.startswith("user:"):
                return {"class": name.removeprefix("user:"), "fields": fields}
            if name == "Surface":
                fields = _fitted_gp(fields)
            if name == "Encoding":
                fields["schema"] = _schema([column["fields"] for column in fields["columns"]])
            return {"tag": _TAGS.get(name, name.lower()), "fields": fields}
        case {"fields": entries}:
            return {"dict": {key: _converted(value) for key, value in entries.items()}}
    return node


def _schema(columns: list[Node]) -> Node:
    """Of how a column was written, only its unit was kept, which moves here."""
    spellings = {
        own["name"]: {
            "kind": own["kind"],
            "unit": own.pop("unit", ""),
            "fractions": abs(own.get("fill", 0)) <= 1,
        }
        for own in columns
        if own["kind"] != "unused"
    }
    return {"dict": {name: {"tag": "spelling", "fields": own} for name, own in spellings.items()}}


def _fitted_gp(old: Node) -> Node:
    """The mean, the unit and the trend move into the GP, and the GP into its posterior."""
    solution = old["solution"]["fields"]
    gp, method, posterior = solution["model"], solution["method"], solution["posterior"]
    held, evidence = posterior["fields"], solution["log_evidence"]
    gp["fields"].update(mean=old["mean"], unit=old["unit"], trend=held.get("trend"))
    match posterior["tag"]:
        case "exact_posterior":
            own = {"data": held["rows"], "alpha": held.get("alpha"), "log_evidence": evidence}
        case "state_space_posterior":
            own = {"data": held["rows"], "tolerance": held["tolerance"]}
        case "vecchia_posterior":
            method["fields"]["likelihood_neighbors"] = k = min(held["k"], 30)
            own = {"data": held["rows"], "k": held["k"], "indexed": held["indexed"]}
            own |= {"likelihood_size": {"tuple": [k, 10_000]}, "log_evidence": evidence}
        case _:
            own = {"Z": held["Z"], "jitter": held["jitter"], "q": held["belief"]}
            own |= {"log_evidence": evidence}
    result = {
        "method": method,
        "posterior": {"tag": posterior["tag"], "fields": {"gp": gp, **own}},
        "template": gp,
        "history": solution["history"],
        "keeps_rows": solution["keeps_rows"],
    }
    scales = {"std": old["column_std"], "rms": old["column_std"], "variance": 1.0}
    return {
        "result": {"tag": "result", "fields": result},
        "n_rows": old["n_rows"],
        "scales": {"tag": "scales", "fields": scales},
        "notes": old["notes"],
        "log_jacobian": -old["n_rows"] * math.log(old["unit"]),
        "noise_factor": old.get("unevenness"),
        "imputed": old.get("stand_ins"),
    }
