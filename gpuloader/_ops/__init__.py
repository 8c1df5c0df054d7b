"""What built-in transforms are made of: a batch's sequences as values, and the operations on them."""
