"""How a device reaches its gateway, and a regional gateway its root."""
