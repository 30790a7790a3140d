"""An OpenAI-compatible inference server for GLM-5.2 and its relatives."""
