"""A host turns the hooks of a training loop into calls of the engine. It alone knows that loop."""
