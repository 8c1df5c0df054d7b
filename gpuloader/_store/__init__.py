"""From samples to flat, unpadded columns, and what is known about them."""
