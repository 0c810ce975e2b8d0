"""The host for a loop that has no hooks: it is told of calls of the model, backward passes and steps."""
