"""The proxy's process: the aiohttp application, start-up and shutdown."""
