"""Records one step and answers "on which line". Needs torch, but not Lightning. See README.md here."""
