"""How the gateway combines updates, guards against bad ones, and makes a step of the result."""
