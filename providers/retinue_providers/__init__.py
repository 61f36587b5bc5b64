"""Neutral messages, routes, adapters, transports and the router. Provisional: see `provider`."""
