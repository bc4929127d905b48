"""The Ray actors that run beside the deployments."""
