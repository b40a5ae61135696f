"""Pure data and rules. Nothing here imports Temporal or does I/O."""
