"""Requests' inputs, read from the files that people have."""
