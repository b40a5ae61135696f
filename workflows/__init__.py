"""Deterministic code. Start at `agent.py`."""
