"""Replies, from a loaded model or from a server."""
