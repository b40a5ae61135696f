"""All of a run's I/O: asking the model, running a tool, notifying."""
