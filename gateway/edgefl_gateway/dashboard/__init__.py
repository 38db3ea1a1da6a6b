"""What `gateway run --http` serves: a page, its JSON, metrics and a health check."""

from edgefl_gateway.dashboard.server import serve_dashboard

__all__ = ["serve_dashboard"]
