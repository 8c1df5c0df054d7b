"""The loader's parts: its options, its batch sources and its iterator."""
