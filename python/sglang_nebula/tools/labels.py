"""Labels beside the points of a plot."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLACES = [(6, -3, "left", "top"), (-6, 3, "right", "bottom"), (6, 3, "left", "bottom"), (-6, -3, "right", "top")]
_MARKER_PIXELS = 5


class Label(NamedTuple):
    text: str
    point: tuple[float, float]
    color: str


def add_labels(axes: "Axes", labels: Sequence[Label]) -> None:
    """Call it last. A label is left out if in every place it would cover another, a line, a marker or the legend."""
    from matplotlib.transforms import Bbox

    figure = axes.get_figure(root=True)
    assert figure
    figure.draw_without_rendering()
    frame, legend = axes.get_window_extent(), axes.get_legend()
    markers = [axes.transData.transform(each.point) for each in labels]
    taken = [Bbox([each, each]).padded(_MARKER_PIXELS) for each in markers]
    taken += [legend.get_window_extent()] if legend else []
    lines = [each.get_transform().transform_path(each.get_path()) for each in axes.lines]
    for text, point, color in labels:
        for x, y, ha, va in _PLACES:
            label = axes.annotate(
                text, point, (x, y), textcoords="offset points", fontsize=7, color=color, ha=ha, va=va
            )
            label.set_in_layout(False)
            box = label.get_window_extent().padded(1)
            is_crossed = any(each.intersects_bbox(box, filled=False) for each in lines)
            if not (is_crossed or box.count_overlaps(taken)) and frame.count_contains(box.corners()) == 4:
                taken.append(box)
                break
            label.remove()
