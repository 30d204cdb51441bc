"""Where the time goes, read back from a service's topics for `headrace top` and `headrace report`."""
