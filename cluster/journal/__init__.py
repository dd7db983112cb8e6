"""Journal locking and opening, and the journal on Redis Streams and NATS JetStream."""
