"""A CSV cell as an input's value."""

import re

import msgspec

from headrace.schemas.service.workflow_spec import InputSpec

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# With a comma, or in a file that has decimal commas, these may be thousands or decimals.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_FLOAT = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)


class Cells:
    def __init__(self, delimiter: str) -> None:
        # Spreadsheets separate cells with semicolons where they write decimals with commas.
        self._points_may_group = delimiter == ";"

    def read(self, name: str, cell: str, spec: InputSpec) -> object:
        """Text and base64 stay as they are, and a tensor is a JSON list. Raises `ValueError`."""
        if not (spec.type.numeric or spec.shape):
            return cell
        text = cell.strip()
        try:
            if spec.shape:
                return msgspec.json.decode(text)
            if spec.dtype == "bool":
                return _BOOLEANS[text.lower()]
        except (KeyError, msgspec.DecodeError):
            raise ValueError(
                f"{name}: expected {'a list such as [1, 2.5]' if spec.shape else 'true or false'}"
            ) from None
        whole = not spec.dtype.startswith("float")
        if _GROUPED.fullmatch(text) and ("," in text or whole or self._points_may_group):
            plain = re.sub("[.,]", "", text)
            raise ValueError(f'{name}: "{text}" is ambiguous; write {plain} or {text.replace(",", ".")}0')
        if not _FLOAT.fullmatch(text):
            raise ValueError(f'{name}: expected a number such as -1.5, with no units or grouping, got "{text[:40]}"')
        self._points_may_group |= "," in text
        # Through a float, a large integer would be rounded.
        integer = re.fullmatch(r"([-+]?\d+)([.,]0*)?", text)
        return int(integer[1]) if integer else float(text.replace(",", "."))
