"""One description of a gather, and three executors of it."""
