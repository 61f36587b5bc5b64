"""What the command and the application both assume when told nothing."""

PROVIDERS = ("openai", "gemini", "anthropic")
MAX_BODY = 4 * 2**20
MAX_CONCURRENCY = 512
TIMEOUT = 600.0
