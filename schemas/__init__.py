"""The service file's model and the message codecs. No Kafka, no engines."""
