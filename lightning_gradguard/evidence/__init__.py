"""What is read from a run: frozen plain records, each beside the code that reads it. Knows nothing of Trainers."""
