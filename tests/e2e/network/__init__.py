"""Traffic into and out of sandboxes."""
