"""The service file: its sections, their checks, and what follows from them."""
