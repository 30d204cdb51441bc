"""What one `headrace run` takes on, and the process around it."""
