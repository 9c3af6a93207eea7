"""The speed chart."""

import xml.etree.ElementTree as ElementTree

from jblas.bench import chart
from jblas.bench.rows import benchmark_rows
from jblas.bench.timing import Measurement, Timing


def measured(**peers):
    return Measurement(Timing(2.0, 0), {k: Timing(v, 0) for k, v in peers.items()}, [], 0, 0, 0)


def test_every_headline_is_a_row():
    assert chart.HEADLINES.keys() <= {row.name for row in benchmark_rows("cpu")}


def test_chart_shows_the_gain_over_the_fastest_plain_jax(tmp_path):
    found = {
        "mxfp4 [n,k], m=1": measured(JAX=90, scaled_dot=62, dense=5),
        "f32 gemm 2048": measured(JAX=1.5, OpenBLAS=1),
        "another row": measured(JAX=14),
    }
    chart.draw(found, "a CPU", tmp_path / "speed.svg")
    texts = [x.text for x in ElementTree.parse(tmp_path / "speed.svg").findall(".//{*}text")]
    times = "\N{MULTIPLICATION SIGN}"
    assert [text[:-1] for text in texts if text.endswith(times)] == ["31", "0.75"]
    assert {"gemm 2048", "jblas on a CPU"} <= set(texts)
