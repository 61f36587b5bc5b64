"""Servers that the tests run against. Nothing here imports retinue."""
