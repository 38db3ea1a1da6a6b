"""Sensor jobs: the fleet beside each device alone, central training and a plain baseline."""
