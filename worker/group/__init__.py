"""Fetch and commit: a worker's place in its consumer group."""
