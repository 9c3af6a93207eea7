"""Packaging, the direction of imports, and the examples in the manual."""

import pathlib
import re
import tomllib

import pytest

ROOT = pathlib.Path(__file__).parents[1]


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*.py") if path.resolve() == path]


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        p.parent.relative_to(ROOT)
        for top in ("jblas", "primitives", "lowering")
        for p in sources(top)
    }
    assert set(listed) == {
        ".".join(("jblas", *f.parts)).replace("jblas.jblas", "jblas") for f in folders
    }


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [("primitives", {"primitives"}), ("lowering", {"primitives", "lowering"})],
)
def test_imports_point_one_way(folder, allowed):
    text = "".join(path.read_text() for path in sources(folder))
    assert set(re.findall(r"^\s*(?:from|import) jblas\.?(\w*)", text, re.MULTILINE)) == allowed


EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    and page.stem not in ("gpu", "tpu")
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(EXAMPLES[page]), {})
