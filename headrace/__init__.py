"""Headrace: a streaming inference worker for Kafka and TensorRT."""
