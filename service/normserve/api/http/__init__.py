"""HTTP itself: connections, bodies, routing, access and replies. No route is defined here."""
