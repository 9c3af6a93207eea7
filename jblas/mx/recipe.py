"""`Recipe`: how a product and its derivatives are quantised."""

import dataclasses

from jblas.primitives.mx.formats import FORMATS
from jblas.primitives.mx.rounding import SCALE_RULES


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The formats and rounding of `mx.matmul`, `jblas.dot_general` and `jblas.einsum`.

    Attributes:
      lhs: the format of the left operand, or None to leave it as it is.
      rhs: likewise, for the right operand.
      grad: the format of the cotangent. Each backward product then quantises both its operands
        along its own contraction. With None, it multiplies the cotangent as it is by the
        quantised operand of the forward product.
      stochastic: whether the backward products round stochastically, which makes them unbiased.
        By default they do if the call has a key. Without one, the noise is seeded by the data.
      hadamard: whether each backward product first rotates both operands by a Hadamard matrix
        with random signs, 32 entries of the contraction at a time, to spread outliers.
      scale_rule: as in `mx.quantize`. Only "rceil" keeps stochastic rounding unbiased.
    """

    lhs: str | None = "mxfp8_e4m3"
    rhs: str | None = "mxfp4"
    grad: str | None = None
    _: dataclasses.KW_ONLY
    stochastic: bool | None = None
    hadamard: bool = False
    scale_rule: str = "rceil"

    def __post_init__(self) -> None:
        choices = dict.fromkeys(("lhs", "rhs", "grad"), (*FORMATS, None)) | {
            "stochastic": (True, False, None),
            "hadamard": (True, False),
            "scale_rule": SCALE_RULES,
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                expected = ", ".join(map(repr, allowed))
                raise ValueError(f"mx.Recipe: {name} must be one of {expected}, got {value!r}")
        if self.grad is None and (self.stochastic or self.hadamard):
            raise ValueError(
                "mx.Recipe: stochastic and hadamard apply to quantised backward products, "
                "so they need a grad format"
            )

    def swapped(self) -> "Recipe":
        """The same recipe for operands in the other order."""
        return dataclasses.replace(self, lhs=self.rhs, rhs=self.lhs)


MXFP8_RECIPE = Recipe("mxfp8_e4m3", "mxfp8_e4m3", "mxfp8_e4m3")
MXFP4_RECIPE = Recipe("mxfp4", "mxfp4", "mxfp4", stochastic=True, hadamard=True)


def check_recipe(routine: str, recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"{routine}: recipe must be an mx.Recipe, such as mx.MXFP8_RECIPE, got {recipe!r}"
        )
