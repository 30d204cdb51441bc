"""The Kafka loop, delivery, health and the command line."""
