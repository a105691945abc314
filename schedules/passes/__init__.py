"""The typed graph, and the passes that run on it before any kernel is written. `pipeline.py` lists them."""
