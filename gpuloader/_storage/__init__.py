"""Where the bytes are: columns, their homes, and views over several stores."""
