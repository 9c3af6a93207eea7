"""Every public name says what it is, and one that computes gives its equation and shapes."""

import inspect
import re

import pytest

import jblas
from jblas import mx
from jblas.handle.table import ROUTINES

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jblas, mx)
    for name in module.__all__
}
# These compute nothing. Those that only move data still have shapes to give.
WITHOUT_SHAPES = {"dots_saveable", "explain", "use_backend"}
WITHOUT_EQUATION = WITHOUT_SHAPES | {"load", "save", "pack_fp4", "unpack_fp4"}
WITHOUT_EQUATION |= {f"{way}_{x}_scales" for way in ("to", "from") for x in ("cublas", "aclblas")}


@pytest.mark.parametrize("name", [name for name, x in PUBLIC.items() if inspect.isfunction(x)])
def test_functions(name):
    doc, name = inspect.getdoc(PUBLIC[name]), name.rpartition(".")[2]
    assert doc
    # A formula in backquotes, which is not just a shape.
    assert name in WITHOUT_EQUATION or re.search(r"`[^`\s[][^`]*[=*@(][^`]*`|`\(", doc)
    assert name in WITHOUT_SHAPES or re.search(r"\[\.\.\.[],]|[Ss]hape", doc)


@pytest.mark.parametrize("name", [name for name, x in PUBLIC.items() if inspect.isclass(x)])
def test_classes_and_their_members(name):
    cls = PUBLIC[name]
    members = {
        name: x
        for name, x in inspect.getmembers(cls)
        if not name.startswith(("_", "tree_"))
        and (inspect.isfunction(x) or isinstance(x, property))
    }
    assert cls.__doc__ and [name for name, x in members.items() if not x.__doc__] == []


def test_the_routines_of_a_handle():
    for name, routine in ROUTINES.items():
        doc = getattr(jblas.Handle, name).__doc__
        assert re.search(r"= |^Returns \w+\(|^Returns the index", doc), name
        sizes = {"m", "n", "k", "kl", "ku", "nrhs", "batch_count", "group_size"}
        assert sizes & {*routine.parameters} <= {*re.findall(r"[a-z_]+", doc)}, name
