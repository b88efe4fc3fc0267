"""The server's own protocols, and who may use them."""
