"""A request's life in the ingress, with no HTTP. Start at pipeline.py, which joins the parts."""
