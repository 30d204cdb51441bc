"""All that speaks Kafka. Only this package imports aiokafka, and the rest use its small types."""
