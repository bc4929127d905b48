"""What serves one engine to many ingresses: output streams, KV transfer and load reports."""
