"""Plans what is read when, runs the rules, merges the ranks, and turns symptoms into findings."""
