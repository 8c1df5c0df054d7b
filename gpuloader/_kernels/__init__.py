"""One description of a gather, its three executors, and the transforms' kernel stages."""
