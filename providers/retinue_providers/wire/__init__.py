"""The four wire formats. Each is pure: an encoder, and a decoder fed one event at a time."""
