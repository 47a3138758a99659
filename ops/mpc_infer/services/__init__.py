"""The dealer, the server and the client."""
