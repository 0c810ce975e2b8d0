"""Python source as it ran: frames, excerpts and searches. Knows nothing of tensors or Trainers."""
