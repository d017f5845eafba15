"""Reaching a server: addresses, gRPC channels, and the sockets that share memory with it."""
