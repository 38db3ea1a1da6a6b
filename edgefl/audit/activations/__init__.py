"""What activations and their gradients give away: to a split job's gateway, or a pool's hosts."""
