"""What layers are made of. A block is one file: its spec, tensors, state, cost and plan."""
