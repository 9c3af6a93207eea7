"""How much accuracy a product may give up. A kernel may always be more accurate."""

from jax import lax

PrecisionLike = str | lax.Precision | lax.DotAlgorithmPreset | tuple | None

# Each level, with the cheapest XLA setting that meets it on every device. HIGH is TF32 on a GPU
# and three bf16 passes on a TPU; DEFAULT is TF32 on a GPU and one bf16 pass on a TPU.
XLA_PRECISION = {
    "full": lax.Precision.HIGHEST,
    "bf16x3": lax.Precision.HIGHEST,
    "tf32": lax.Precision.HIGH,
    "default": lax.Precision.DEFAULT,
    "bf16": lax.Precision.DEFAULT,
}

_JAX_NAMES = {
    "highest": "full",
    "float32": "full",
    "high": "tf32",
    "tensorfloat32": "tf32",
    "bfloat16_3x": "bf16x3",
    "fastest": "default",
    "bfloat16": "bf16",
    "bf16_bf16_f32_x3": "bf16x3",
    "tf32_tf32_f32": "tf32",
    "bf16_bf16_f32": "bf16",
}


def precision_level(routine: str, precision: PrecisionLike) -> str:
    """Returns the key of `XLA_PRECISION` that a user's `precision` argument stands for."""
    if precision is None:
        return "full"
    if isinstance(precision, tuple) and len(precision) == 2:
        levels = [precision_level(routine, side) for side in precision]
        return min(levels, key=list(XLA_PRECISION).index)
    name = str(getattr(precision, "name", precision)).lower()
    level = _JAX_NAMES.get(name, name)
    if level in XLA_PRECISION:
        return level
    if name.upper() in lax.DotAlgorithmPreset.__members__:
        return "full"
    raise ValueError(
        f"{routine}: precision must be None, 'tf32', 'bf16x3', 'bf16' or one of JAX's precision "
        f"values, got {precision!r}"
    )
