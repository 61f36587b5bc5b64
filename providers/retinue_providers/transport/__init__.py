"""HTTP: connection pools per proxy, on aiohttp under asyncio and httpx2 under trio."""
