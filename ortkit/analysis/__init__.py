"""What a graph demands: its batch axis, the roles of its inputs and dims, and their limits."""
