"""What runs in Flower's environment. Only `direct` and `superlink` import Flower."""
