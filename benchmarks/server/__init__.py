"""One server under load, abuse and signals."""
