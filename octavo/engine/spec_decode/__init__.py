"""Speculative decoding: the speculator, and its n-gram and draft model proposers."""
