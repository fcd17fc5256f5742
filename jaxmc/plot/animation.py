"""An animation of a kernel's steps."""

import html
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from jaxmc.base import arguments
from jaxmc.base.module import PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.plot import bins, canvas
from jaxmc.plot.density import Density
from jaxmc.plot.page import page
from jaxmc.plot.parameters import Parameters
from jaxmc.plot.recording import Steps, watch
from jaxmc.plot.scene import Scene

MAX_FRAMES = 1000
"""A GIF is put together in memory, and this many frames take about 250 MB."""

FPS, MAX_FPS = 6, 50
"""Slow enough to follow each proposal. Browsers slow down a GIF that asks for more than 50."""

INCHES, DPI = 4.8, 100
"""Three frames fit across a screen."""

NUM_COLOURS, EXACT_COLOURS = 128, 12
"""Enough for smooth lines, and for every flat area: the paper, the contours and the bars."""


class Animation:
    """What `animate` returns. It plays in a notebook, and `save` writes it to a file.

    Attributes:
        axes: The main axes, and those of the histograms above and beside them. Changes show in every frame.
        steps: What is shown: `draws`, and for each step of the first chain, `tried` and `accepted`.

    Example:
        >>> kernel = jaxmc.RandomWalk(lambda x: -0.5 * x @ x, step_size=1.5)
        >>> film = jaxmc.plot.animate(kernel, np.zeros(2), key=jax.random.key(0), num_steps=20)
        >>> axes = film.show(10)
    """

    def __init__(self, scene: Scene, axes: np.ndarray, steps: Steps, thin: int, title: str) -> None:
        self.axes, self.steps, self._scene, self._title = axes, steps, scene, title
        self._shown = range(len(steps.accepted), 0, -thin)[::-1]
        self.show(-1)

    def __len__(self) -> int:
        return len(self._shown)

    def show(self, frame: int) -> np.ndarray:
        """Put one frame on the axes, and return them."""
        if not -len(self) <= frame < len(self):
            raise IndexError(f"frame is {frame}, but there are {len(self)} frames.")
        self._scene.show(self._shown[frame])
        return self.axes

    def save(self, path: str | os.PathLike[str], *, fps: float = FPS) -> None:
        """Write a .gif, or an .html page that needs no other file and no network."""
        path, delay = Path(path), _delay(fps)
        if path.suffix.lower() not in (".gif", ".html"):
            raise ValueError(f"path must end in .gif or .html, but is {str(path)!r}.")
        if not path.parent.is_dir():
            raise FileNotFoundError(f"There is no folder {str(path.parent)!r} to save in.")
        if path.suffix.lower() == ".html":
            path.write_text(self.to_html(fps=fps), encoding="utf-8")
        else:
            first, *rest = self._frames()
            first.save(path, save_all=True, append_images=rest, duration=delay, loop=0)

    def to_html(self, *, fps: float = FPS) -> str:
        """The text of the page."""
        return page(self._frames(), self._title, _delay(fps))

    def _repr_html_(self) -> str:
        # In a frame of its own, so that the players in one notebook do not share names.
        width, height = self.axes[0].figure.bbox.size.astype(int)
        size = f'width="{width}" height="{height + 40}"'
        return f'<iframe srcdoc="{html.escape(self.to_html())}" {size} style="border: 0"></iframe>'

    def _frames(self) -> Iterator[Image.Image]:
        """Draw the background once, and only what moves for each frame."""
        figure, moving = self.axes[0].figure.figure, self._scene.moving
        screen = figure.canvas
        paper = FigureCanvasAgg(figure)
        try:
            for artist in moving:
                artist.set_animated(True)
            paper.draw()
            background = paper.copy_from_bbox(figure.bbox)

            def picture(frame: int) -> Image.Image:
                paper.restore_region(background)
                self.show(frame)
                for artist in moving:
                    figure.draw_artist(artist)
                return Image.fromarray(np.asarray(paper.buffer_rgba())).convert("RGB")

            # One palette keeps the background from flickering, and lets a GIF store only what changes.
            palette = _palette(picture(-1))
            for frame in range(len(self)):
                yield picture(frame).quantize(palette=palette, dither=Image.Dither.NONE)
        finally:
            for artist in moving:
                artist.set_animated(False)
            figure.set_canvas(screen)


def animate(
    kernel: Kernel,
    positions: PyTree,
    *,
    key: jax.Array,
    num_steps: int = 100,
    thin: int = 1,
    limits: Any = None,
    title: str | None = None,
    ax: Any = None,
) -> Animation:
    """Animate any kernel on a two-dimensional target: its proposals, acceptances and growing histograms.

    Args:
        positions: One start, or several as for `run`. The first chain is followed, and all fill the
            histograms.
        thin: Steps for each frame.
        limits: ((left, right), (bottom, top)). By default, what holds the draws and the density round them.
        title: By default the name of the kernel.
        ax: Three axes of one figure: the main ones, and those for the histograms above and beside them.

    Example:
        >>> kernel = jaxmc.RandomWalk(lambda x: -0.5 * x @ x, step_size=1.5)
        >>> film = jaxmc.plot.animate(kernel, np.zeros(2), key=jax.random.key(0), num_steps=20)
    """
    thin = arguments.count("thin", thin)
    if (num_frames := -(-arguments.count("num_steps", num_steps) // thin)) > MAX_FRAMES:
        raise ValueError(
            f"An animation takes up to {MAX_FRAMES:,} frames, but {num_steps:,} steps make {num_frames:,}. "
            f"Pass thin={-(-num_steps // MAX_FRAMES)}, or take fewer steps."
        )
    spans = None if limits is None else bins.checked(limits, 2)
    axes = _new_axes() if ax is None else canvas.given(ax, 3)
    steps = watch(kernel, positions, key, num_steps)
    columns, density = Parameters(steps.draws).choose(None), Density(kernel, (), steps.draws)
    spans = spans or density.widened([bins.view(values, values[0]) for values in columns.values()])
    title = type(kernel).__name__ if title is None else str(title)
    canvas.title(axes[1], canvas.shortened(title))
    return Animation(Scene(axes, steps, columns, density.on(spans), spans), axes, steps, thin, title)


def _new_axes() -> np.ndarray:
    """On a figure that pyplot does not know, so that a notebook shows no still beside the film."""
    figure = Figure((INCHES, INCHES), DPI)
    margins = {"left": 0.14, "right": 0.98, "bottom": 0.1, "top": 0.9, "wspace": 0.03, "hspace": 0.03}
    cells = figure.add_gridspec(2, 2, width_ratios=(5, 1), height_ratios=(1, 5), **margins)
    return np.array([figure.add_subplot(cells[place]) for place in [(1, 0), (0, 0), (1, 1)]])


def _palette(picture: Image.Image) -> Image.Image:
    """Colours that cover those of a picture."""
    # The commonest are kept exactly. Otherwise the pale contours merge with the greys of text.
    pixels = np.asarray(picture).reshape(-1, 3)
    _, first, counts = np.unique(pixels @ 256 ** np.arange(3), return_index=True, return_counts=True)
    common = pixels[first[np.argsort(-counts)[:EXACT_COLOURS]]]
    palette = picture.quantize(NUM_COLOURS - EXACT_COLOURS, Image.Quantize.MAXCOVERAGE)
    colours = np.vstack([common, np.reshape(palette.getpalette() or [], (-1, 3))]).astype(int)
    # Pillow looks colours up to six bits, so a later, similar colour could replace an exact one.
    twins = np.tril(abs(colours[:, None] - colours).max(-1) <= 8, -1).any(1)
    palette.putpalette(colours[~twins].ravel().tolist())
    return palette


def _delay(fps: float) -> int:
    if arguments.real_array("fps", fps, 0, positive=True) > MAX_FPS:
        raise ValueError(f"fps must be at most {MAX_FPS}, but is {fps}. To go faster, raise thin.")
    return round(1000 / fps)
