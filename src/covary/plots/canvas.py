"""What all pictures share."""

from typing import Any

from matplotlib import dates
from matplotlib.axes import Axes
lazy from matplotlib import pyplot

INK, ACCENT, GREY = "#1f5fa8", "#d9671e", "#444444"


def axes(ax: Axes | None, height: float = 3.8) -> Axes:
    if ax is None:
        ax = pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain(text: Any, most: int = 36) -> str:
    """Return a user's text so that it fits, and so that Matplotlib takes none of it for maths."""
    shown = "".join(c if c.isprintable() else " " for c in str(text)) or "(empty)"
    return (shown if len(shown) <= most else shown[: most - 1] + "…").replace("$", r"\$")


def label_x(ax: Axes, name: str, values: Any) -> None:
    ax.set_xlabel(plain(name, 50))
    if values.dtype.kind != "M":
        ax.locator_params(axis="x", nbins=5)
    else:
        locator: Any = dates.AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


def band(ax: Axes, x: Any, mean: Any, lower: Any, upper: Any, label: str = "Mean") -> None:
    ax.fill_between(x, lower, upper, color=INK, alpha=0.2, linewidth=0, label="95% band")
    ax.plot(x, mean, color=INK, label=label)


def points(ax: Axes, x: Any, y: Any, label: str | None = "Data") -> None:
    size, alpha = (14, 0.9) if len(y) <= 200 else (5, 0.5) if len(y) <= 3000 else (2, 0.25)
    ax.scatter(
        x, y, size, GREY, alpha=alpha, linewidths=0, label=label, rasterized=len(y) > 500, zorder=3
    )


def legend(ax: Axes, title: str | None = None) -> Axes:
    """Put the key above the axes, where it hides nothing."""
    options: dict[str, Any] = {
        "columnspacing": 1.0,
        "handlelength": 1.3,
        "handletextpad": 0.4,
        "borderaxespad": 0,
    }
    ax.yaxis.get_offset_text().set_horizontalalignment("right")
    options |= {"title": title, "title_fontsize": "small", "alignment": "left"}
    ax.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize="small", **options
    )
    return ax
