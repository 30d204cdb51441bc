"""Many architectures, each against its own library: tiny ones in the tests, and trained ones in `make zoo`."""
