"""What hosts agents: the worker, its connection, settings and storage."""
