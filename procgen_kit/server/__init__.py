"""The evaluation server."""
