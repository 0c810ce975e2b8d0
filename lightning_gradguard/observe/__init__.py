"""Only the module from which release 0.1.0 gave ``Window``."""
