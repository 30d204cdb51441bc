"""Requests that end or hang the process that runs them."""
