"""Speed, memory and quality on a CPU."""
