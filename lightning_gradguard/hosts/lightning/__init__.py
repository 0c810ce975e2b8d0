"""The host for Lightning's Trainer."""
