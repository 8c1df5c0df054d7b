"""Where the bytes are: columns, their homes, and the store that owns them."""
