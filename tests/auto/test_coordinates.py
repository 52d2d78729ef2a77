"""Planar and spherical coordinates, variograms and maps."""

import re

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import haversine_distances

import covary
from covary import GPClassifier, GPRegressor, kernels, plots
from covary.cli import main
from covary.inspection import maps
from tests import textbook

rng = np.random.default_rng(0)
GLOBE = pd.DataFrame(
    {"lon": rng.uniform(-180, 180, 200), "lat": np.degrees(np.arcsin(rng.uniform(-1, 1, 200)))}
)
PACIFIC = GLOBE.assign(lon=(GLOBE.lon / 20 + 360) % 360 - 180, lat=GLOBE.lat / 10 - 17)


def evaluate_field(table):
    return np.sin(np.radians(table.lon) * 2) * np.cos(np.radians(table.lat)) + table.lat / 90


def test_spherical_distance_is_chord_length_in_kilometres():
    kernel = kernels.Place(kernels.Matern(3000.0, nu=0.5), sphere=True)
    chords = 2 * 6371.0088 * np.sin(haversine_distances(np.radians(GLOBE[["lat", "lon"]])) / 2)
    assert_allclose(kernel(GLOBE), np.exp(-chords / 3000), atol=1e-9)
    assert_allclose(kernel.replace(centre=[30.0, 40.0])(GLOBE), kernel(GLOBE), atol=1e-9)


@pytest.mark.parametrize(
    "has_covariate", [False, True], ids=["coordinates only", "with a covariate"]
)
@pytest.mark.parametrize("table", [GLOBE, PACIFIC], ids=["globe", "pacific"])
@pytest.mark.slow
def test_prediction_is_continuous_at_antimeridian_in_either_longitude_convention(
    table, has_covariate, tmp_path
):
    y, antimeridian = (
        evaluate_field(table),
        pd.DataFrame({"lon": [179.9999, -179.9999, 180.0001], "lat": -15.0}),
    )
    if has_covariate:
        table, antimeridian = (
            table.assign(depth=np.cos(np.arange(200))),
            antimeridian.assign(depth=0.3),
        )
    model, wrapped_model = (
        GPRegressor().fit(inputs, y) for inputs in (table, table.assign(lon=table.lon % 360))
    )
    mean = model.predict(antimeridian)
    assert np.ptp(mean) < 1e-4 and np.abs(mean - evaluate_field(antimeridian)).max() < 0.05
    assert_allclose(wrapped_model.predict(antimeridian), mean, atol=2e-3)
    assert "one place, on the sphere" in model.summary() and " km" in model.summary()
    model.save(tmp_path / "model")
    assert_allclose(covary.load(tmp_path / "model").predict(antimeridian), mean)


def test_rotated_anisotropy_ranges_and_bearing_are_recovered():
    X = np.random.default_rng(1).uniform(0, 10, (300, 2))
    major_axis, minor_axis = np.array([[0.5, 0.866], [0.866, -0.5]])  # 30 degrees east of north
    scaled = np.column_stack([X @ major_axis / 4, X @ minor_axis])
    y = np.random.default_rng(2).multivariate_normal(
        np.zeros(300), textbook.compute_rbf(scaled, scaled, 1, 1) + 0.01 * np.eye(300)
    )
    major_range, minor_range, bearing = (
        GPRegressor(kernels.RBF(), coordinates=(0, 1)).fit(X, y).kernel_.ranges()
    )
    assert_allclose(
        [major_range, minor_range], np.sqrt(2 * np.log(20)) * np.array([4, 1]), rtol=0.2
    )
    assert bearing == pytest.approx(30, abs=5)
    default_model = GPRegressor(coordinates=(0, 1)).fit(X, y)
    assert any(
        abs(int(angle) - 30) < 6 for angle in re.findall(r"along (\d+)°", default_model.summary())
    )
    assert GPRegressor(default_model.kernel_, coordinates=(0, 1)).fit(X, y).score(X, y) > 0.95


def test_coordinate_detection_requires_standard_names_and_degrees():
    def detect_coordinates(table, **settings):
        detected = (
            GPRegressor(optimize=False, **settings)
            .fit(table, evaluate_field(GLOBE))
            .encoding_.coordinates
        )
        return detected and (*detected.names, detected.sphere)

    assert detect_coordinates(GLOBE.set_axis(["Longitude", "LAT"], axis=1).iloc[:, ::-1]) == (
        "Longitude",
        "LAT",
        True,
    )
    assert detect_coordinates(
        GLOBE.add_prefix("pickup_"), coordinates=("pickup_lat", "pickup_lon")
    ) == (
        "pickup_lon",
        "pickup_lat",
        True,
    )
    assert detect_coordinates(GLOBE.set_axis(["x", "y"], axis=1), coordinates=("x", "y")) == (
        "x",
        "y",
        False,
    )
    assert (
        detect_coordinates(GLOBE * 1000)
        is detect_coordinates(GLOBE, coordinates=())
        is detect_coordinates(GLOBE, kernel=kernels.RBF())
        is None
    )
    for table, coordinates, message in (
        (GLOBE * 1000, ("lon", "lat"), "do not hold degrees"),
        (GLOBE, "lon", "must be two columns"),
        (GLOBE, ("lon", "lon"), "two different columns"),
        (GLOBE, ("lon", "depth"), "depth"),
    ):
        with pytest.raises(ValueError, match=message):
            detect_coordinates(table, coordinates=coordinates)


@pytest.mark.parametrize("method", ["exact", "sparse", "svgp", "vecchia"])
def test_every_method_supports_coordinates(method):
    table = GLOBE.assign(kind=["a", "b"] * 100, depth=np.cos(np.arange(200)))
    configured_method = (
        method
        if method in ("exact", "vecchia")
        else {"sparse": covary.methods.Sparse(40), "svgp": covary.methods.SVGP(40, max_steps=150)}[
            method
        ]
    )
    model = GPRegressor(method=configured_method).fit(table[:150], evaluate_field(table)[:150])
    assert model.score(table[150:], evaluate_field(table)[150:]) > 0.9


def test_variogram_matches_pairwise_semivariance_and_map_cells_are_square():
    X = np.random.default_rng(0).uniform(0, 10, (150, 2)) * [1, 0.5]
    X = X[(X[:, 0] < 3) | (X[:, 0] > 8)]
    y = np.sin(X[:, 0]) + X[:, 1]
    model = GPRegressor(coordinates=(0, 1), transform="none").fit(X, y)
    _, empirical, _, counts = maps.variogram(model, 0)
    distances = np.linalg.norm(X[:, None] - X, axis=2)
    pair_mask = (distances > 0) & (distances < distances.max() / 2)
    assert empirical @ counts / counts.sum() == pytest.approx(
        ((y[:, None] - y) ** 2)[pair_mask].mean() / 2
    )
    grid = maps.cells(model, 50)
    assert len(grid.east) == 50 and np.diff(grid.north)[0] == pytest.approx(np.diff(grid.east)[0])
    assert not grid.near[np.abs(grid.inputs[:, 0] - 5.5) < 0.3].any() and grid.near.mean() > 0.5
    ax = plots.map(model, ax=Figure().subplots(), cells=50)
    assert ax.get_aspect() == 1
    mean, _ = model.predict(grid.inputs[grid.near], return_std=True)
    assert_allclose(ax.collections[0].get_array().compressed(), mean)
    with pytest.raises(ValueError, match="no coordinates"):
        plots.map(GPRegressor().fit(X, y))


@pytest.mark.slow
def test_cli_fits_cokriging_model_and_writes_report_and_maps(tmp_path, monkeypatch):
    def run_cli(command):
        return CliRunner().invoke(main, command.split(), catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    table = PACIFIC[:60].set_axis(["x", "y"], axis=1).abs()
    table = table.assign(
        a=np.sin(table.x / 3), b=(-np.sin(table.x / 3))[:20], soil=["clay", "clay", "sand"] * 20
    )
    table.to_csv("sites.csv", index=False)
    result = run_cli(
        "fit sites.csv --target a,b --coordinates X,Y -o m --report r.html --test sites.csv"
    )
    assert "on 60 rows" in result.stdout and "On the map" in (tmp_path / "r.html").read_text()
    assert (
        run_cli("map m -o map.csv --cells 20 --draws 2").exit_code
        == run_cli("map m -o map.png --cells 20").exit_code
        == 0
    )
    grid = pd.read_csv("map.csv")
    assert_allclose(
        grid[["a_mean", "b_mean"]],
        covary.load("m").predict(grid[["x", "y"]].assign(soil="clay")),
        atol=1e-8,
    )
    assert {"b_lower", "b_draw_2", "near_data"} < set(grid) and (tmp_path / "map.png").read_bytes()[
        1:4
    ] == b"PNG"
    assert "for a picture" in run_cli("map m -o map.doc").stderr
    GPClassifier().fit(GLOBE, evaluate_field(GLOBE) > 0).save("classes")
    run_cli("map classes -o classes.csv --cells 20")
    assert_allclose(pd.read_csv("classes.csv").filter(like="probability").sum(axis=1), 1)
