"""A lazily evaluated query result that polars, pandas and DuckDB accept directly."""

import json
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any

from ...errors import RecordError


class Table:
    """An iterable of rows as dicts. Each iteration runs the query again, and fetches rows in batches.

    With the `notebook` extra, a table also implements the Arrow PyCapsule interface, so an integer column
    that contains nulls keeps its integer type in a data frame.

    Args:
        column_types: The Python type of each column, by name.
        read_rows: A function that runs the query and returns its rows.
    """

    def __init__(
        self, column_types: Mapping[str, type], read_rows: Callable[[], Iterator[dict[str, Any]]]
    ) -> None:
        self._column_types, self._read_rows = column_types, read_rows

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._read_rows()

    def to_columns(self) -> dict[str, list[Any]]:
        """Read all rows into memory in columnar form.

        Returns:
            The list of values of each column, by name.
        """
        columns: dict[str, list[Any]] = {name: [] for name in self._column_types}
        for row in self:
            for name, values in columns.items():
                values.append(row[name])
        return columns

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Export all rows as an Arrow stream. Raise `RecordError` if nanoarrow is not installed."""
        try:
            import nanoarrow as arrow
        except ImportError as error:
            raise RecordError(
                "Data frames require the `notebook` extra. In the checkout, run: pip install '.[notebook]'"
            ) from error
        arrow_types: dict[type, tuple[Any, Callable[[Any], Any] | None]] = {
            str: (arrow.string(), None),
            int: (arrow.int64(), None),
            float: (arrow.float64(), None),
            bool: (arrow.bool_(), None),
            dict: (arrow.string(), json.dumps),
            datetime: (arrow.timestamp("us", "UTC"), lambda timestamp: round(timestamp.timestamp() * 1e6)),
        }
        columns, arrays = self.to_columns(), []
        for name, values in columns.items():
            schema, convert = arrow_types[self._column_types[name]]
            arrays.append(
                arrow.c_array(
                    [value if value is None else convert(value) for value in values] if convert else values,
                    schema,
                )
            )
        struct = arrow.struct(
            {name: arrow_types[column_type][0] for name, column_type in self._column_types.items()}
        )
        batch = arrow.c_array_from_buffers(struct, len(arrays[0]), [None], children=arrays)
        return arrow.c_array_stream(batch).__arrow_c_stream__(requested_schema)
