"""Models and judges behind an OpenAI-compatible server."""
