"""Pictures and sound: how fleets learn them, and what their encoders cost."""
