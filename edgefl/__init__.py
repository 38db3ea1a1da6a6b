"""How a fleet of small devices learns one model."""
