"""What tests and benchmarks stand on: brokers, worker processes, models and text."""
