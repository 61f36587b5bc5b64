"""Stores: an append-only journal of records for each agent."""
