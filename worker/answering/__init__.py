"""Answer: from a batch of requests to their encoded results."""
