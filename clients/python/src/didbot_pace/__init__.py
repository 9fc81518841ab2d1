"""httpx transports that wait for a server's rate limits instead of being refused."""

from ._transport import AsyncPacedTransport, PacedTransport

__all__ = ["AsyncPacedTransport", "PacedTransport"]
