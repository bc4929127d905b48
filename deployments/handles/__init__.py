"""How an ingress reaches the other deployments."""
