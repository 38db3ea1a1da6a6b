"""What travels between parties: messages, envelopes, chunks and topics. No I/O."""
