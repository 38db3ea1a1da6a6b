"""What is learned: data, architectures, training, export and serving."""
