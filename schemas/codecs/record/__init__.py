"""Users' own events."""
