"""A folder for each check: its settings, and one file for each rule."""
