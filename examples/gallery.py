"""Film kernels on targets, and write a page of them side by side: python examples/gallery.py FOLDER."""

import argparse
import html
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxmc
from jaxmc import plot


def banana(x):
    return -(x[0] ** 2) / 4.5 - 2 * (x[1] - x[0] ** 2 / 2 + 1) ** 2


def ring(x):
    return -0.5 * ((jnp.linalg.norm(x) - 2.5) / 0.3) ** 2


def peaks(x):
    summits = np.array([[-2.5, -1.5], [2.5, -1.5], [0, 2.5]])
    return jax.nn.logsumexp(-2 * jnp.sum((x - summits) ** 2, 1))


TARGETS = {"banana": banana, "ring": ring, "peaks": peaks}
# Left to itself, a view would not reach a peak that no chain found.
LIMITS = {"banana": ((-4.8, 4.8), (-3, 8.5)), "ring": (-4, 4), "peaks": (-4.5, 4.5)}
KERNELS = {
    "RandomWalk": lambda target: jaxmc.RandomWalk(target, step_size=1.0),
    "MALA": lambda target: jaxmc.MALA(target, step_size=0.5),
    "HMC": lambda target: jaxmc.HMC(target, step_size=0.2, num_steps=12),
    "NUTS": lambda target: jaxmc.NUTS(target, step_size=0.2),
    "Slice": jaxmc.Slice,
    "Stretch": jaxmc.Stretch,
    "ParallelTempering": lambda target: jaxmc.ParallelTempering(
        target, jaxmc.RandomWalk(target, step_size=1.0), num_temperatures=6
    ),
}


def gallery(folder, kernels, targets, num_steps):
    """A GIF and a player for each pair, and index.html, with a row for each kernel."""
    starts, rows = np.random.default_rng(0).normal([1.5, -1], 0.3, (16, 2)), []
    for kernel in kernels:
        cells = []
        for target in targets:
            title, stem = f"{kernel}: {target}", f"{kernel}-{target}"
            move = KERNELS[kernel](TARGETS[target])
            film = plot.animate(
                move, starts, key=jax.random.key(0), num_steps=num_steps, limits=LIMITS[target], title=title
            )
            film.save(folder / f"{stem}.gif")
            film.save(folder / f"{stem}.html")
            picture = f'<img src="{stem}.gif" alt="{html.escape(title)}">'
            cells.append(f'<td><a href="{stem}.html">{picture}</a></td>')
            print(f"{title}: {film.steps.accepted.mean():.0%} accepted")
        rows.append(f"<tr>{''.join(cells)}</tr>\n")
    head = '<!doctype html><meta charset="utf-8"><title>Kernels by targets</title>'
    head += "<style>img {width: 100%}</style>"
    (folder / "index.html").write_text(f"{head}\n<table>\n{''.join(rows)}</table>\n")


def walks(folder, kernels):
    """walk.png: the first 60 draws of a chain of each kernel, on the banana."""
    figure, axes = plt.subplots(
        1, len(kernels), figsize=(3.2 * len(kernels), 3), sharey=True, squeeze=False, layout="constrained"
    )
    starts = np.random.default_rng(0).normal([-1, 0.5], 0.3, (16, 2))
    for ax, kernel in zip(axes[0], kernels, strict=True):
        trace = jaxmc.run(KERNELS[kernel](banana), starts, key=jax.random.key(1), num_steps=60)
        plot.walk(trace, banana, num_chains=1, limits=LIMITS["banana"], ax=ax)
        ax.set_title(kernel)
        ax.set_axis_off()
    figure.savefig(folder / "walk.png", dpi=90)
    plt.close(figure)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument(
        "--targets", nargs="*", choices=TARGETS, default=list(TARGETS), help="none: only walk.png"
    )
    parser.add_argument("--num-steps", type=int, default=80)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    walks(options.folder, options.kernels[:3])
    if options.targets:
        gallery(options.folder, options.kernels, options.targets, options.num_steps)
