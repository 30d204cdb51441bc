"""Publish: results, dead letters and timings, in order."""
