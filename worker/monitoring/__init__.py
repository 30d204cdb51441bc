"""What a worker shows of itself: probes, metrics, spans and logs."""
