"""`edgefl simulate`: a whole fleet on one machine, from a job to a bundle and a report."""
