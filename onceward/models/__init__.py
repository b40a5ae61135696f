"""The two OpenAI wire formats, and what their errors mean."""
