"""What all plots share: a column's width, marks that survive in grey, ticks, legends and files."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import Locator
from matplotlib.transforms import ScaledTranslation
lazy from matplotlib import pyplot

from qiskit_learnobs.files import PathLike, write_atomically

WIDTH, HEIGHT = 3.4, 2.4  # inches; the width is a column of a journal
FORMATS = ("png", "pdf")
# Okabe and Ito's colours, which colour-blind readers tell apart, without their pale yellow.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^Dv<>PX"
DASHES = ("-", (0, (4, 1.5)), (0, (5, 1.2, 1, 1.2)), (0, (2, 1)), (0, (4, 1, 1, 1, 1, 1)))

_FONT_SIZE = 8
_AXIS_DEPTH = 0.4  # inches that level tick labels and the axis label take
_OURS = "learnobs"  # marks a figure whose height is ours to change


def new_axes(panels: int = 1, height: float = HEIGHT, figure: Figure | None = None) -> list[Axes]:
    """So many axes, one above another, in a figure that is one column wide."""
    figure = figure or Figure()
    figure.set(
        size_inches=(WIDTH, height * panels), dpi=150, layout_engine="constrained", gid=_OURS
    )
    axes = list(figure.subplots(panels, squeeze=False)[:, 0])
    for ax in axes:
        ax.tick_params(which="both", labelsize=_FONT_SIZE)
        ax.spines[["top", "right"]].set_visible(False)
        for axis in (ax.xaxis, ax.yaxis):
            axis.label.set_fontsize(_FONT_SIZE)
            axis.get_offset_text().set_fontsize(_FONT_SIZE)
    return axes


def axes_or_new(ax: Axes | None, height: float = HEIGHT) -> Axes:
    """The caller's axes, or those of a new pyplot figure."""
    if ax is not None:
        return ax
    return new_axes(1, height, pyplot.figure())[0]


def font_size(ax: Axes) -> float:
    """The size of the axis labels, which all other text follows."""
    return float(ax.xaxis.label.get_fontsize())


def set_title(ax: Axes, text: str) -> None:
    ax.set_title(text, fontsize=font_size(ax))


def literal(text: object) -> str:
    """``text`` such that Matplotlib neither reads ``$`` as mathematics nor hides it for a ``_``."""
    shown = str(text).replace("$", r"\$")
    return f" {shown}" if shown.startswith("_") else shown


def look(number: int) -> dict[str, Any]:
    """The colour and marker of the series with this number."""
    return {"color": COLORS[number % len(COLORS)], "marker": MARKERS[number % len(MARKERS)]}


class SpacedTicks(Locator):
    """As many of the ``labels``' places as fit side by side, however wide the axes are drawn."""

    def __init__(self, labels: dict[float, str]) -> None:
        self.labels = labels

    def __call__(self) -> list[float]:
        ax: Any = self.axis.axes  # type: ignore[union-attr]
        size = ax.xaxis.majorTicks[0].label1.get_fontsize() * ax.figure.dpi / 72
        kept: list[tuple[float, float, float]] = []
        for place, label in self.labels.items():  # the first have the right of way
            middle = ax.get_xaxis_transform().transform((place, 0))[0]
            reach = size * (0.32 * len(label) + 0.25)
            if all(abs(middle - other) >= reach + room for _, other, room in kept):
                kept.append((place, middle, reach))
        return sorted(place for place, _, _ in kept)


def set_spaced_ticks(ax: Axes, labels: dict[float, str]) -> None:
    ax.xaxis.set_major_locator(SpacedTicks(labels))
    ax.xaxis.set_major_formatter(lambda place, _: labels.get(place, f"{place:g}"))
    ax.set_xticks([], minor=True)


def legend_below(ax: Axes, handles: Sequence[Artist] | None = None) -> None:
    """Put the legend under the axis label, where it covers no data, in the columns that fit."""
    figure: Any = ax.get_figure(root=True)
    entries = list(ax.get_legend_handles_labels()[0] if handles is None else handles)
    earlier = ax.get_legend()
    depth = ax.bbox.y0 - ax.xaxis.get_tightbbox(for_layout_only=False).y0  # type: ignore[union-attr]
    under = ax.transAxes + ScaledTranslation(0, -depth / figure.dpi, figure.dpi_scale_trans)
    style: dict[str, Any] = {"frameon": False, "fontsize": 0.9 * font_size(ax), "borderpad": 0}
    style |= {"columnspacing": 1, "handletextpad": 0.5, "labelspacing": 0.3, "handlelength": 2.4}
    for columns in range(min(len(entries), 4), 0, -1):
        legend = ax.legend(
            handles=entries,
            loc="upper right",
            bbox_to_anchor=(1, 0),
            bbox_transform=under,
            ncols=columns,
            borderaxespad=0.4,
            **style,
        )
        if (box := legend.get_window_extent()).width <= 1.15 * ax.bbox.width:
            break
    if box.width <= ax.bbox.width:  # a wider one reaches under the tick labels at the left
        legend.set_loc("upper center")
        legend.set_bbox_to_anchor((0.5, 0), under)
    if figure.get_gid() == _OURS:
        usual = _AXIS_DEPTH * figure.dpi
        before = earlier.get_window_extent().height if earlier else min(usual - depth, 0)
        figure.set_figheight(figure.get_figheight() + (box.height - before) / figure.dpi)


def write_figure(ax: Axes, folder: PathLike, name: str) -> list[Path]:
    """Write the figure of ``ax`` as NAME.png and NAME.pdf, and return their paths."""
    figure: Any = ax.get_figure(root=True)
    paths = [Path(folder) / f"{name}.{suffix}" for suffix in FORMATS]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path, suffix in zip(paths, FORMATS, strict=True):
        content = BytesIO()
        with rc_context({"pdf.fonttype": 42}):  # journals refuse the default, Type 3
            figure.savefig(content, format=suffix, dpi=200, metadata={"CreationDate": None})
        figure.set_layout_engine("none")  # the second file keeps the first one's layout
        write_atomically(path, content.getvalue())
    return paths
