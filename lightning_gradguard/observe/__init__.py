"""Lightning's hooks in, plain observations out. Only this package knows about accumulation, scaling and ranks."""
