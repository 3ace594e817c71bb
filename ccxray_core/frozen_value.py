"""The base class of the immutable values that are loaded on a measured start-up path.

Values are normally attrs classes. The Herdr badge, the status line and a repeated `ccxray usage` are short
processes, to which importing attrs and generating each class's methods would add over 25 ms. `FrozenValue`
generates no code and imports only `typing`. Use it only for values on a measured start-up path.
"""

from typing import Any, ClassVar, Self, dataclass_transform


@dataclass_transform(frozen_default=True)
class FrozenValue:
    """An immutable value whose fields are the annotations of its class.

    Fields are passed by position or by keyword. A value assigned in the class body is the field's default,
    and must be immutable. Instances support equality, hashing, pickling and `copy.replace`.

    Annotations are evaluated when the class is created, so quote a name that is imported lazily.

    Attributes:
        field_names: The names of the class's fields, in order.
    """

    # One tuple holds all fields, because storing it is several times faster than setting each attribute.
    __slots__ = ("_values",)

    field_names: ClassVar[tuple[str, ...]] = ()
    _defaults: ClassVar[dict[str, Any]] = {}
    _indexes: ClassVar[dict[str, int]] = {}
    _values: tuple[Any, ...]

    def __init_subclass__(cls) -> None:
        declared_names = tuple(cls.__annotations__)
        cls.field_names = cls.field_names + declared_names
        cls.__match_args__ = cls.field_names  # type: ignore[attr-defined, misc]
        cls._defaults = cls._defaults | {
            name: vars(cls)[name] for name in declared_names if name in vars(cls)
        }
        cls._indexes = {name: index for index, name in enumerate(cls.field_names)}
        for name in declared_names:
            setattr(cls, name, _create_field_property(cls._indexes[name]))

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        if kwargs or len(args) != len(self.field_names):
            args = self._bind_arguments(args, kwargs)
        _set_values(self, args)

    @classmethod
    def _bind_arguments(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Return the value of every field in order, from `args`, then `kwargs`, then the defaults."""
        if len(args) > len(cls.field_names):
            raise TypeError(f"{cls.__name__} has {len(cls.field_names)} fields, got {len(args)} arguments")
        try:
            remaining_values = [
                kwargs.pop(name) if name in kwargs else cls._defaults[name]
                for name in cls.field_names[len(args) :]
            ]
        except KeyError as error:
            raise TypeError(f"{cls.__name__} is missing the argument {error}") from None
        if kwargs:
            raise TypeError(f"{cls.__name__} got the unknown or repeated argument {min(kwargs)!r}")
        return (*args, *remaining_values)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by name, in order. Nested values are not converted."""
        return dict(zip(self.field_names, self._values, strict=True))

    def __replace__(self, /, **changes: Any) -> Self:
        values = list(self._values)
        for name, value in changes.items():
            if name not in self._indexes:
                raise TypeError(f"{type(self).__name__} has no field {name!r}")
            values[self._indexes[name]] = value
        return type(self)(*values)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._values

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable: use copy.replace to change {name!r}")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable: {name!r} cannot be deleted")

    def __eq__(self, other: object) -> bool:
        return self._values == other._values if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._values)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.to_dict().items())
        return f"{type(self).__name__}({fields})"


def _create_field_property(index: int) -> property:
    return property(lambda instance: instance._values[index])


# The slot's own setter bypasses `__setattr__`.
_set_values = vars(FrozenValue)["_values"].__set__
