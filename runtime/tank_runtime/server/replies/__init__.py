"""What the routes share in writing a reply."""
