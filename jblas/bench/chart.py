"""Draws the headline rows of the benchmark as one chart."""

import pathlib
from collections.abc import Mapping

from jblas.bench.timing import Measurement
from jblas.bench.workloads import JAX, SCALED_DOT

# The rows, from the top, and what the chart calls them.
HEADLINES = {
    "mxfp4 [n,k], m=1": "MXFP4 weight 4096², 1 row",
    "mxfp8_e4m3 [n,k], m=1": "MXFP8 weight 4096², 1 row",
    "mxfp4 [n,k], m=16": "MXFP4 weight 4096², 16 rows",
    "bfloat16 [n,k], m=1": "bf16 weight 4096², 1 row",
    "blas symv 4096 f32": "symv 4096",
    "blas trsm 2048 f32": "trsm 2048",
    "blas syrk 2048 f32": "syrk 2048",
    "batched gemm 16": "2048 gemms of 16²",
    "f32 gemm 2048": "gemm 2048",
    "conjugate gradients 4096": "Conjugate gradients 4096",
    "Muon step 1024 x 1024 f32": "Muon step 1024²",
    "training step 1024 x 1536": "MLP training step",
}
# Each has a contrast of about 4 to 1 on both white and near-black.
_INK, _BAR = "#747c86", "#2f7fe0"


def draw(found: Mapping[str, Measurement], device: str, path: pathlib.Path) -> None:
    """Saves as SVG each headline's speed-up over the fastest way to write it in plain JAX."""
    import matplotlib
    from matplotlib.figure import Figure

    gains = {label: _gain(found[name]) for name, label in HEADLINES.items() if name in found}
    style = {
        "svg.fonttype": "none",
        "svg.hashsalt": "jblas",
        "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
        "text.color": _INK,
        "axes.labelcolor": _INK,
        "xtick.color": _INK,
        "ytick.color": _INK,
    }
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure = Figure((7.5, 1.1 + 0.28 * len(gains)))
        figure.set_layout_engine("constrained", w_pad=0.15, h_pad=0.08)
        axes = figure.add_subplot(xscale="log", frame_on=False)
        bars = axes.barh(list(gains), [x - 1 for x in gains.values()], 0.62, left=1, color=_BAR)
        for bar, gain in zip(bars, gains.values(), strict=True):
            text = f"{gain:.{0 if gain >= 10 else 1 if gain >= 2 else 2}f}\N{MULTIPLICATION SIGN}"
            axes.text(1.04 * max(gain, 1), bar.get_center()[1], text, va="center", weight="bold")
        axes.axvline(1, color=_INK, linewidth=1)
        axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100], [str(tick) for tick in ticks])
        axes.set_xlim(0.9 * min(1, *gains.values()), 1.7 * max(2, *gains.values()))
        axes.set_xlabel("times faster than plain jitted JAX (log scale)")
        axes.minorticks_off()
        axes.tick_params(axis="y", length=0)
        axes.invert_yaxis()
        figure.suptitle(f"jblas on {device}", size="medium", wrap=True)
        figure.savefig(path, format="svg", transparent=True, metadata={"Date": None})


def _gain(found: Measurement) -> float:
    plain = min(timing.seconds for name, timing in found.peers.items() if name in (JAX, SCALED_DOT))
    return plain / found.jblas.seconds
