"""How the gateway combines updates, and guards against bad ones."""
