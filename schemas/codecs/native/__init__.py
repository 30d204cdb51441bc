"""Headrace's own messages."""
