"""A batch's way through a plan, on threads."""
