"""The forms that an endpoint's messages may take. Each feeds the same columns."""
