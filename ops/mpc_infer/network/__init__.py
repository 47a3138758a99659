"""Sockets, TLS and framing."""
