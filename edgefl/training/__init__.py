"""What a job trains: its model package, and one device's round."""
