"""The C functions that create, change, read and destroy the descriptors of Lt."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

from jblas.handle.errors import invalid, unsupported
from jblas.handle.lt.descriptors import Matmul, Preference, Transform
from jblas.handle.lt.layout import Layout
from jblas.handle.parameters import integer
from jblas.handle.vendors.helpers import Common

# By the end of an attribute's name, the enumeration of its values.
_ENUMERATED = {
    "compute_type": "compute_type",
    "type": "type",
    "scale_mode": "scale_mode",
    "pointer_mode": "pointer_mode",
    "batch_mode": "batch_mode",
    "fill_mode": "fill_mode",
    "order": "order",
    "epilogue": "epilogue",
    **dict.fromkeys(("transa", "transb", "transc"), "trans"),
}
_UNSET_TYPE = -1


@dataclasses.dataclass(eq=False)
class Descriptor:
    """Holds the settings of a layout, matmul, transform or preference, until it is destroyed."""

    settings: Any


def settings_of(argument: str, descriptor: Any, kind: type) -> Any:
    if not isinstance(descriptor, Descriptor) or not isinstance(descriptor.settings, kind):
        is_destroyed = isinstance(descriptor, Descriptor) and descriptor.settings is None
        found = "one that has been destroyed" if is_destroyed else repr(descriptor)
        raise invalid(argument, f"must be a {kind.__name__} descriptor, got {found}")
    return descriptor.settings


class Descriptors(Common):
    def _attribute(self, kind: type, attr: Any) -> str:
        name = self._vendor[kind.__name__].meaning("attr", attr).lower()
        if name not in kind._fields:  # type: ignore[attr-defined]
            raise unsupported("attr", f"{name.upper()} is not an attribute that jblas has")
        return name

    def _enumeration(self, name: str) -> Any:
        kind = next((kind for end, kind in _ENUMERATED.items() if name.endswith(end)), "")
        return self._vendor.enumerations.get(kind)

    def _decoded(self, name: str, value: Any) -> Any:
        if name.endswith("_pointer"):
            return value
        if name.endswith("data_type") and isinstance(value, int) and value == _UNSET_TYPE:
            return None
        if enumeration := self._enumeration(name):
            return enumeration.meaning(name, value)
        if name.startswith(("epilogue_act", "max_waves")) and isinstance(value, numbers.Real):
            return float(value)
        return integer(name, value)

    def _created(self, kind: type, **values: Any) -> Descriptor:
        return Descriptor(kind(**{name: self._decoded(name, x) for name, x in values.items()}))

    def matrix_layout_create(self, type: int, rows: int, cols: int, ld: int) -> Descriptor:
        return self._created(Layout, type=type, rows=rows, cols=cols, ld=ld)

    def matmul_desc_create(self, compute_type: int, scale_type: int) -> Descriptor:
        return self._created(Matmul, compute_type=compute_type, scale_type=scale_type)

    def matrix_transform_desc_create(self, scale_type: int) -> Descriptor:
        return self._created(Transform, scale_type=scale_type)

    def matmul_preference_create(self) -> Descriptor:
        return self._created(Preference)

    # Python has no descriptor on the stack to initialise.
    matrix_layout_init, matmul_desc_init = matrix_layout_create, matmul_desc_create
    matrix_transform_desc_init = matrix_transform_desc_create
    matmul_preference_init = matmul_preference_create


def _attribute_calls(kind: type) -> dict[str, Callable[..., Any]]:
    """The SetAttribute, GetAttribute and Destroy of one kind of descriptor."""

    def set_attribute(
        self: "Descriptors", desc: Descriptor, attr: int, value: Any, size: int = 0
    ) -> None:
        """Takes the value itself, where C takes its address and size."""
        settings, name = settings_of("desc", desc, kind), self._attribute(kind, attr)
        desc.settings = settings._replace(**{name: self._decoded(name, value)})

    def get_attribute(self: "Descriptors", desc: Descriptor, attr: int, size: int = 0) -> Any:
        name = self._attribute(kind, attr)
        value, enumeration = getattr(settings_of("desc", desc, kind), name), self._enumeration(name)
        if enumeration is None:
            return value
        return _UNSET_TYPE if value is None else enumeration.number(value)

    def destroy(self: "Descriptors", desc: Descriptor) -> None:
        settings_of("desc", desc, kind)
        desc.settings = None

    return {call.__name__: call for call in (set_attribute, get_attribute, destroy)}


_KINDS = {
    "matrix_layout": Layout,
    "matmul_desc": Matmul,
    "matrix_transform_desc": Transform,
    "matmul_preference": Preference,
}
for _prefix, _kind in _KINDS.items():
    for _action, _call in _attribute_calls(_kind).items():
        setattr(Descriptors, f"{_prefix}_{_action}", _call)

DESCRIPTOR_FUNCTIONS = [
    f"{prefix}_{action}"
    for prefix in _KINDS
    for action in ("create", "init", "destroy", "set_attribute", "get_attribute")
]
