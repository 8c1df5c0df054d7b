"""Every workaround for torch, Lightning, Accelerate and older releases. Only the public classes import these."""
